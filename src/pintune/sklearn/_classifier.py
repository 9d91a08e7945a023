"""A classifier that never loses a row that it got right."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import validate_data
from torch import Tensor
from torch.nn.functional import cross_entropy

from pintune._pins.labels import Labels
from pintune.sklearn._base import PinnedEstimator, as_tensor
from pintune.sklearn._network import Network


class PinnedClassifier(ClassifierMixin, PinnedEstimator):
    """A neural network whose ``partial_fit`` learns new rows and classes, and keeps its pins.

    After each call, the rows that it classifies rightly are pinned: every later ``partial_fit``
    leaves them right, or raises ``TuningError`` and changes nothing.

    Args:
        hidden_layer_sizes: The width of each hidden layer.
        learning_rate: The peak rate of AdamW.
        steps: Steps of training in each call. By default 60 epochs, within 300 to 6,000 steps.
        batch_size: New rows per step. As many pinned rows join them.
        max_pins: Keep at most this many pins, chosen by ``select_pins``. Others may be lost.
        random_state: Seeds the weights and the batches.

    Attributes:
        classes_: The classes so far, sorted.
        n_pins_: The number of pinned rows.
        n_rows_seen_: The number of rows given so far.
        network_: The ``torch.nn.Module``, from raw features to logits.
    """

    def fit(self, X: Any, y: Any) -> "PinnedClassifier":
        """Start afresh, without any earlier pins."""
        return self._round(X, y, None, first=True)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> "PinnedClassifier":
        """Learn more rows. ``classes`` may name classes ahead of their rows; it is optional."""
        return self._round(X, y, classes, first=not self.__sklearn_is_fitted__())

    def predict(self, X: Any) -> np.ndarray:
        best = self._predicted(X).argmax(1).numpy()
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        return self._predicted(X).softmax(1).numpy()

    def _round(self, X: Any, y: Any, classes: Any, *, first: bool) -> "PinnedClassifier":
        self._check_settings()
        X, y = validate_data(self, X, y, reset=first, dtype=np.float64)
        check_classification_targets(y)
        named = [] if classes is None else [np.asarray(list(classes))]
        known = unique_labels(y, *named, *([] if first else [self.classes_]))
        x, old = as_tensor(X), None
        network = self._network(x, len(known), first=first)
        if not first:
            places = as_tensor(np.searchsorted(known, self.classes_))
            network.grow(len(known), places)
            old = self._pinned[0], places[self._pinned[1]]
        self._learn(network, (x, as_tensor(np.searchsorted(known, y))), old, None)
        self.classes_: np.ndarray = known
        return self

    def _pin_set(self, x: Tensor, y: Tensor, tolerance: float | None) -> Labels:
        return Labels(x, y)

    def _right(self, outputs: Tensor, y: Tensor, tolerance: float | None) -> Tensor:
        return outputs.argmax(1) == y

    def _loss(self, network: Network, x: Tensor, y: Tensor) -> Tensor:
        # Smoothing keeps logits moderate, so that a later class has less far to rise.
        return cross_entropy(network(x), y, label_smoothing=0.02)
