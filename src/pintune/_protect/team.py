"""Who guards a run of training: this process alone, or the first of several.

Ranks that each did the guard's work would drift apart, since kernels and BatchNorm statistics
differ among them. So the leader does it, and sends the others what it changed.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pintune._model.precision import is_half
from pintune._model.snapshot import Snapshot, tensors_of
from pintune._protect.monitor import Diverged
from pintune._solver.outcome import Reason, Status
from pintune._tune.link import Link, LinkLost
from pintune._tune.result import Result, TuningError

STAGES = ("the start", "optimizer.step()", "guard.step()", "the end")


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside ``DistributedDataParallel``, compiled or not. Any other is left as it is."""
    wrapper = getattr(model, "_orig_mod", model)
    return wrapper.module if isinstance(wrapper, DistributedDataParallel) else model


def inner_patterns(
    model: nn.Module, patterns: str | Iterable[str] | None
) -> str | Iterable[str] | None:
    """``params`` for the model inside a wrapper, if they were written for the wrapper."""
    inner = unwrapped(model)
    if patterns is None or inner is model or hasattr(inner, "module"):
        return patterns
    each = [patterns] if isinstance(patterns, str) else patterns
    return [own.removeprefix("module.") if isinstance(own, str) else own for own in each]


def hook_again(model: nn.Module) -> None:
    """Solving in float32 gives half weights new gradient nodes, which a wrapper wouldn't average.

    It makes a new reducer, as after unpickling.
    """
    wrapper = getattr(model, "_orig_mod", model)
    if isinstance(wrapper, DistributedDataParallel) and is_half(wrapper):
        wrapper.__setstate__(dict(vars(wrapper)))


def require_all_ranks(model: nn.Module) -> None:
    wrapper = getattr(model, "_orig_mod", model)
    wrapped = isinstance(wrapper, DistributedDataParallel)
    if wrapped and dist.get_world_size(cast(Any, wrapper).process_group) != dist.get_world_size():
        raise ValueError("protect needs DistributedDataParallel over all processes, not some")


def unchanged(lost: LinkLost) -> TuningError:
    message = f"{lost} The model is unchanged."
    return TuningError(message, Result(Status.INTERRUPTED, message, (), reason=Reason.PROCESS_LOST))


class Team:
    """Without a link it is one process, which leads."""

    def __init__(self, link: Link | None) -> None:
        self.link = link
        self.leads = link is None or link.leads

    def lead(self, stage: str, work: Callable[[], Any]) -> Any:
        """The leader does ``work``. All get what it returns, as JSON, or its ``Diverged``."""
        if (link := self.link) is None:
            return work()
        with link.closed_on_error():
            outcome = {}
            try:
                outcome["value"] = work() if self.leads else None
            except Diverged as cause:
                outcome["diverged"] = str(cause)
            self.meet(stage)
            outcome = link.spread_json(outcome)
        if "diverged" in outcome:
            raise Diverged(outcome["diverged"])
        return outcome["value"]

    def meet(self, stage: str) -> None:
        """Wait for the others, and refuse to go on if they have come to another stage."""
        if (link := self.link) is None:
            return
        counts = link.add(torch.tensor([int(stage == other) for other in STAGES])).tolist()
        if max(counts) < link.size:
            link.close()
            places = " and ".join(name for name, n in zip(STAGES, counts, strict=True) if n)
            raise ValueError(
                f"the processes are out of step, at {places}. Each must take as many steps"
            )

    @torch.no_grad()
    def spread(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite ``tensors`` with the leader's."""
        if (link := self.link) is None:
            return
        with link.closed_on_error():
            dense = [tensor.to_dense() for tensor in tensors]
            link.spread_weights(dense)
            for tensor, values in zip(tensors, dense, strict=True):
                if tensor.is_sparse:
                    tensor.copy_(values.to_sparse(tensor.sparse_dim()))
        torch.clear_autocast_cache()

    def spread_changes(self, snapshot: Snapshot) -> None:
        """Give all the leader's value of each parameter and buffer that has changed anywhere."""
        if (link := self.link) is None:
            return
        now, changed = tensors_of(snapshot.model), snapshot.changed()
        # A cache that has grown may differ in shape among the ranks, and is no part of the weights.
        marks = [
            (name in changed, name not in now or now[name].shape != old.shape)
            for name, old in snapshot.values.items()
        ]
        counts = zip(snapshot.values, link.add(torch.tensor(marks).long()).tolist(), strict=True)
        self.spread([now[name] for name, (moved, grown) in counts if moved and not grown])

    def share(self, pins: Tensor) -> Tensor:
        return pins if self.link is None else pins[self.link.rank :: self.link.size]

    @torch.no_grad()
    def add_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """Sum ``.grad`` over the ranks. It stays ``None`` where no rank has one."""
        if (link := self.link) is None:
            return
        used = link.add(torch.tensor([int(p.grad is not None) for p in parameters]))
        for parameter, count in zip(parameters, used.tolist(), strict=True):
            if count:
                own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = own.copy_(link.add(own.cpu().contiguous()))
