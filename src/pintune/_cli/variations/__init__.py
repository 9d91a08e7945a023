"""Harmless variations of an input: some for the solver to aim at, and others to judge it by."""
