"""Batched raw outputs, for the layers above."""

from pintune._model.answers import answers

__all__ = ["answers"]
