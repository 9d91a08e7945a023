"""A regressor that never loses a row that it got right."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils.validation import validate_data
from torch import Tensor

from pintune._checks import require_positive
from pintune._pins.outputs import Outputs
from pintune.sklearn._base import PinnedEstimator, as_tensor
from pintune.sklearn._network import Network

DEFAULT_ATOL = 0.25  # Standard deviations of the first targets.


class PinnedRegressor(RegressorMixin, PinnedEstimator):
    """A neural network whose ``partial_fit`` learns new rows, and keeps its pins.

    After each call, the rows that it predicts within ``atol`` of their targets are pinned: every
    later ``partial_fit`` leaves them so, or raises ``TuningError`` and changes nothing.

    Args:
        atol: In the units of ``y``. By default, a quarter of the first targets' standard deviation.

    The other arguments and the attributes are those of ``PinnedClassifier``, with ``atol_``, the
    tolerance in use, in place of ``classes_``.
    """

    def __init__(
        self,
        hidden_layer_sizes: Sequence[int] = (128, 128),
        *,
        atol: float | None = None,
        learning_rate: float = 0.01,
        steps: int | None = None,
        batch_size: int = 128,
        max_pins: int | None = None,
        random_state: Any = None,
    ) -> None:
        super().__init__(
            hidden_layer_sizes,
            learning_rate=learning_rate,
            steps=steps,
            batch_size=batch_size,
            max_pins=max_pins,
            random_state=random_state,
        )
        self.atol = atol

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any) -> "PinnedRegressor":
        """Start afresh, without any earlier pins."""
        return self._round(X, y, first=True)

    def partial_fit(self, X: Any, y: Any) -> "PinnedRegressor":
        """Learn more rows."""
        return self._round(X, y, first=not self.__sklearn_is_fitted__())

    def predict(self, X: Any) -> np.ndarray:
        return self._predicted(X).squeeze(1).numpy()

    def _round(self, X: Any, y: Any, *, first: bool) -> "PinnedRegressor":
        self._check_settings()
        require_positive("atol", self.atol)
        X, y = validate_data(
            self, X, y, reset=first, dtype=np.float64, y_numeric=True, multi_output=True
        )
        x, targets = as_tensor(X), as_tensor(y.astype(np.float64)).reshape(len(X), -1)
        network = self._network(x, targets.shape[1], first=first)
        if first:
            spread = targets.std(0, correction=0)
            network.offset = targets.mean(0)
            size = network.offset.abs()
            network.unit = spread.where(spread > 1e-12 * size, size.where(size > 0, 1))
        elif targets.shape[1] != network.head.out_features:
            raise ValueError(
                f"y has {targets.shape[1]} columns, but had {network.head.out_features} before"
            )
        atol = float(self.atol or DEFAULT_ATOL * network.unit.mean())
        self._learn(network, (x, targets), None if first else self._pinned, atol)
        self.atol_ = atol
        return self

    def _pin_set(self, x: Tensor, y: Tensor, tolerance: float | None) -> Outputs:
        return Outputs(x, y, tolerance)

    def _right(self, outputs: Tensor, y: Tensor, tolerance: float | None) -> Tensor:
        assert tolerance is not None
        return (outputs - y).abs().amax(1) <= tolerance

    def _loss(self, network: Network, x: Tensor, y: Tensor) -> Tensor:
        return ((network(x) - y) / network.unit).square().mean()
