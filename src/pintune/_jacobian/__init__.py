"""Jacobians of rows with respect to parameters, as Gram matrices and products."""
