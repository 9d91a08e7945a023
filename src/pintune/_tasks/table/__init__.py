"""Models that pintune trains itself, on the columns of a table."""
