"""The kinds of model that the command line works on, behind one ``Checkpoint`` protocol."""
