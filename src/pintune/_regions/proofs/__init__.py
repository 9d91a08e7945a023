"""Prove conditions on the outputs of a network, for every input in a box."""
