"""A guard's state in a file, so that a run can stop and go on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pintune import _files
from pintune._model.snapshot import Snapshot, tensors_of
from pintune._pins.base import PinSet
from pintune._protect.corrector import Corrector

KIND, VERSION = "guard", 2  # Version 1 had no recent batches.
ORIGINAL, RECENT = "original.", "recent."


@dataclass(frozen=True, eq=False)
class GuardState:
    original: dict[str, Tensor]  # The tensors that training had changed, as they were before it.
    slack: Tensor
    state: dict[str, Any]
    recent: list[list[Tensor]]  # The last batches of training, oldest first.


def save(
    path: _files.FilePath,
    snapshot: Snapshot,
    corrector: Corrector,
    keep: Sequence[PinSet],
    recent: Sequence[Sequence[Tensor]],
) -> None:
    changed = snapshot.changed()
    body = {
        "pins": [pins._fingerprint() for pins in keep],
        "model": _digest(snapshot.values),
        "state": corrector.state(),
        "recent": list(map(len, recent)),
    }
    body["trained"] = _trained(snapshot, changed)
    tensors = {ORIGINAL + name: value for name, value in changed.items()}
    for i, batch in enumerate(recent):
        tensors |= {f"{RECENT}{i}.{j}": part for j, part in enumerate(batch)}
    _files.save(path, KIND, VERSION, body, tensors | {"slack": corrector.monitor.slack})


def load(path: _files.FilePath, snapshot: Snapshot, keep: Sequence[PinSet]) -> GuardState:
    """Refuses other pins, and a model that the file doesn't take back to where the run began."""
    with _files.opened(path, KIND, VERSION) as (body, tensors):
        slack = tensors.pop("slack")
        sizes = enumerate(body.get("recent", ()))
        recent = [[tensors.pop(f"{RECENT}{i}.{j}") for j in range(size)] for i, size in sizes]
        original = {name.removeprefix(ORIGINAL): value for name, value in tensors.items()}
        if body["pins"] != [pins._fingerprint() for pins in keep]:
            raise ValueError("it was saved with other pins")
        now = tensors_of(snapshot.model)
        fits = all(
            name in now and (now[name].shape, now[name].dtype) == (value.shape, value.dtype)
            for name, value in original.items()
        )
        if not fits or body["model"] != _digest(snapshot.values | original):
            raise ValueError("it was saved with another model; load that run's weights first")
        if body["trained"] != _trained(snapshot, original):
            raise ValueError("the model's weights are not those at the save; load those first")
        return GuardState(original, slack, body["state"], recent)


def _trained(snapshot: Snapshot, changed: Mapping[str, Tensor]) -> str:
    return _digest({name: p for name, p in snapshot.model.named_parameters() if name in changed})


def _digest(tensors: Mapping[str, Tensor]) -> str:
    return _files.digest({name: tensor.to_dense() for name, tensor in tensors.items()})
