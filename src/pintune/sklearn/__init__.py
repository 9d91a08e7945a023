"""scikit-learn estimators whose ``partial_fit`` keeps what earlier rows got right."""

from importlib.util import find_spec

if find_spec("sklearn") is None:
    raise ModuleNotFoundError(
        "pintune.sklearn needs scikit-learn: install pintune's extra [sklearn]", name="sklearn"
    )

from pintune.sklearn._classifier import PinnedClassifier
from pintune.sklearn._regressor import PinnedRegressor

__all__ = ["PinnedClassifier", "PinnedRegressor"]
