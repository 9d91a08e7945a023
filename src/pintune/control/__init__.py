"""Controlled systems as models, and the control theory of tuning them without forgetting."""

from pintune.control._disc import disc
from pintune.control._fields import ControlAffine
from pintune.control._manifolds import SO3, Manifold, Sphere
from pintune.control._system import ControlledODE

__all__ = ["SO3", "ControlAffine", "ControlledODE", "Manifold", "Sphere", "disc"]
