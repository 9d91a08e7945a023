"""Controlled systems as models, and the control theory of tuning them without forgetting."""

from pintune.control._baselines import penalty_method, q_folded
from pintune.control._brackets import lie_bracket, maneuver_set
from pintune.control._controls import control_norm, get_control, set_control
from pintune.control._costs import cost_gradient, ensemble_cost, memorizes, sample_cost, trajectory
from pintune.control._diagnosis import Diagnosis, diagnose
from pintune.control._disc import disc
from pintune.control._distribution import distribution, distribution_ranks, is_bracket_generating
from pintune.control._fields import ControlAffine
from pintune.control._history import History
from pintune.control._kernel import UpdateCheck, check_update, kernel, project
from pintune.control._linearization import (
    endpoint_operator,
    gramian,
    is_linearly_controllable,
    linearize,
    transition_matrix,
    variation,
)
from pintune.control._manifolds import SO3, Manifold, Sphere
from pintune.control._phases import learn, refine, shrink, three_phases
from pintune.control._robust import RobustHistory, robustify, worst_shift
from pintune.control._system import ControlledODE

__all__ = [
    "SO3",
    "ControlAffine",
    "ControlledODE",
    "Diagnosis",
    "History",
    "Manifold",
    "RobustHistory",
    "Sphere",
    "UpdateCheck",
    "check_update",
    "control_norm",
    "cost_gradient",
    "diagnose",
    "disc",
    "distribution",
    "distribution_ranks",
    "endpoint_operator",
    "ensemble_cost",
    "get_control",
    "gramian",
    "is_bracket_generating",
    "is_linearly_controllable",
    "kernel",
    "learn",
    "lie_bracket",
    "linearize",
    "maneuver_set",
    "memorizes",
    "penalty_method",
    "project",
    "q_folded",
    "refine",
    "robustify",
    "sample_cost",
    "set_control",
    "shrink",
    "three_phases",
    "trajectory",
    "transition_matrix",
    "variation",
    "worst_shift",
]
