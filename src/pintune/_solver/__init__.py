"""The solver: the smallest change of the weights that meets all rows."""
