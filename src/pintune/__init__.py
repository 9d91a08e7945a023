"""Teach a trained model new samples while the samples you pin keep their answers."""

__version__ = "0.1.0"
