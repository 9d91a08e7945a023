"""Calling a model, choosing its parameters, and leaving it as it was found."""
