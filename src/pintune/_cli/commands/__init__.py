"""One module per command, named after it.

A module's docstring is its help. It has ``add_arguments(parser)`` and ``run(args)``, which returns
the exit status. A flag is the keyword of the same name, and the library checks its value. Heavy
imports belong inside ``run``, so that ``--help`` answers at once.
"""
