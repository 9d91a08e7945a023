"""What the two estimators share: one round of learning under the pins of the earlier rounds."""

import copy
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from pintune._checks import require_positive, require_whole
from pintune._model.descent import descend
from pintune._pins.base import PinSet
from pintune._protect.protection import protect
from pintune._protect.selection import select_pins
from pintune._tune.result import TuningError
from pintune.sklearn._network import Network

EPOCHS, FEWEST_STEPS, MOST_STEPS = 60, 300, 6000
# If the pins can't be kept at the learning rate given, these shares of it are tried.
RETRIES = (1, 1 / 10, 1 / 100)
PREDICTED_AT_ONCE = 8192

Rows = tuple[Tensor, Tensor]


class PinnedEstimator(BaseEstimator, ABC):
    n_rows_seen_: int

    def __init__(
        self,
        hidden_layer_sizes: Sequence[int] = (128, 128),
        *,
        learning_rate: float = 0.01,
        steps: int | None = None,
        batch_size: int = 128,
        max_pins: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.learning_rate = learning_rate
        self.steps = steps
        self.batch_size = batch_size
        self.max_pins = max_pins
        self.random_state = random_state

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "network_")

    @abstractmethod
    def _pin_set(self, x: Tensor, y: Tensor, tolerance: float | None) -> PinSet: ...

    @abstractmethod
    def _right(self, outputs: Tensor, y: Tensor, tolerance: float | None) -> Tensor: ...

    @abstractmethod
    def _loss(self, network: Network, x: Tensor, y: Tensor) -> Tensor: ...

    def _check_settings(self) -> None:
        for name in ("batch_size", "steps", "max_pins"):
            require_whole(name, getattr(self, name))
        for size in np.ravel(self.hidden_layer_sizes):
            require_whole("hidden_layer_sizes", size)
        require_positive("learning_rate", self.learning_rate)

    def _seed(self, *, first: bool) -> int:
        seed = int(check_random_state(self.random_state).randint(2**31))
        return seed + (0 if first else self.n_rows_seen_)

    def _network(self, x: Tensor, outputs: int, *, first: bool) -> Network:
        """A new network or a copy, so that a round that fails leaves the estimator as it was."""
        if not first:
            return copy.deepcopy(self.network_)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self._seed(first=True))
            return Network(x, np.ravel(self.hidden_layer_sizes).tolist(), outputs)

    def _learn(self, network: Network, new: Rows, old: Rows | None, atol: float | None) -> None:
        """Train on ``new`` while ``old`` stays right, then pin all that is right."""
        seed, seen = self._seed(first=old is None), len(new[0])
        network.scale_new_columns(new[0])
        if old is not None:
            fresh, seen = _unpinned(new[0], old[0]), seen + self.n_rows_seen_
            agree = self._right(_outputs(network, new[0][~fresh]), new[1][~fresh], atol)
            if lost := int((~agree).sum()):
                message = f"{lost} of the new rows contradict a pin on the same features; pins win"
                warnings.warn(message, stacklevel=4)
            new = new[0][fresh], new[1][fresh]
        decides = atol is not None or network.head.out_features > 1
        if len(new[0]) and decides:
            self._train(network, new, old if old and len(old[0]) else None, atol, seed)
        x, y = new if old is None else (torch.cat([old[0], new[0]]), torch.cat([old[1], new[1]]))
        right = self._right(_outputs(network, x), y, atol)
        x, y = x[right], y[right]
        if self.max_pins is not None and len(x) > self.max_pins:
            if decides:
                chosen = select_pins(network, x, y, self.max_pins, atol=atol)
                x, y = chosen.x, chosen.y
            x, y = x[: self.max_pins].clone(), y[: self.max_pins].clone()
        self.network_, self._pinned = network.eval(), (x, y)
        self.n_pins_, self.n_rows_seen_ = len(x), seen

    def _train(
        self, network: Network, new: Rows, old: Rows | None, atol: float | None, seed: int
    ) -> None:
        if old is None:
            for _ in self._descend(network, new, None, self.learning_rate, seed):
                pass
            if not all(parameter.isfinite().all() for parameter in network.parameters()):
                raise TuningError("training diverged; lower learning_rate")
            return
        # Where no row that was right has been dropped, the pins' own answers are the best guide.
        whole = self.max_pins is None or len(old[0]) < self.max_pins
        pins = self._pin_set(*old, atol)
        for share in RETRIES:
            rehearse, rate = 0 if whole else None, share * self.learning_rate
            with protect(network, pins, rehearse=rehearse, check=False, progress=False) as guard:
                for _ in self._descend(network, new, old, rate, seed):
                    guard.step()
            if guard.result is not None and guard.result.ok:
                return
        raise TuningError(
            "the new rows can't be learnt while the pins hold; the estimator is unchanged. "
            "Widen hidden_layer_sizes, or pin fewer rows with max_pins.",
            guard.result,
        )

    def _descend(
        self, network: Network, new: Rows, old: Rows | None, rate: float, seed: int
    ) -> Iterator[int]:
        """Yields after each step."""
        generator = torch.Generator().manual_seed(seed)
        size, count = self.batch_size, len(new[0])
        steps = self.steps or min(max(EPOCHS * math.ceil(count / size), FEWEST_STEPS), MOST_STEPS)
        # Old rows count by their number, but never for less than half.
        share = 0.0 if old is None else min(max(len(old[0]) / (len(old[0]) + count), 0.5), 0.9)

        def loss(x: Tensor, y: Tensor) -> Tensor:
            if len(x) > size:
                rows = torch.randint(len(x), (size,), generator=generator)
                x, y = x[rows], y[rows]
            return self._loss(network, x, y)

        def losses() -> list[Tensor]:
            return [loss(*new) if old is None else torch.lerp(loss(*new), loss(*old), share)]

        return descend(network.parameters(), losses, steps, rate, decay=0.05, clip=False)

    def _predicted(self, X: Any) -> Tensor:
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, dtype=np.float64)
        return _outputs(self.network_, as_tensor(X))


def as_tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(array, order="C"))


@torch.no_grad()
def _outputs(network: Network, x: Tensor) -> Tensor:
    return torch.cat([network(part) for part in x.split(PREDICTED_AT_ONCE)])


def _unpinned(x: Tensor, pinned: Tensor) -> Tensor:
    """A row whose input is pinned has nothing to teach: it agrees with the pin, or loses to it."""
    known = {row.tobytes() for row in pinned.numpy() + 0.0}
    return torch.tensor([row.tobytes() not in known for row in x.numpy() + 0.0])
