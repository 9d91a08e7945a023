"""Messages between the processes of one call."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

LEADER = 0


class LinkLost(ConnectionError):
    """Another process failed or died."""


class Link:
    """A gloo group of all ranks, for this call alone.

    Closing it breaks the others' waits, so a process that fails needn't be able to tell them.
    """

    made = 0

    def __init__(self) -> None:
        Link.made += 1
        if not dist.is_initialized():
            if "RANK" not in os.environ:
                raise ValueError(
                    "distributed=True needs torchrun, or torch.distributed.init_process_group()"
                )
            dist.init_process_group("gloo")
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.leads = self.rank == LEADER
        self._group: Any = None
        _attempt(lambda: setattr(self, "_group", dist.new_group(backend="gloo")))

    def close(self) -> None:
        if self._group is not None:
            dist.destroy_process_group(self._group)
        self._group = None

    @contextmanager
    def closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def add(self, tensor: Tensor) -> Tensor:
        """The sum of all ranks' tensors."""
        self._send(lambda: dist.all_reduce(tensor, group=self._group))
        return tensor

    def spread(self, tensor: Tensor) -> Tensor:
        """The leader's tensor, in the place of one of its shape."""
        self._send(lambda: dist.broadcast(tensor, LEADER, group=self._group))
        return tensor

    def spread_weights(self, parameters: Sequence[Tensor]) -> None:
        for parameter in parameters:
            values = parameter.detach().cpu().contiguous()
            self.spread(values.view(-1).view(torch.uint8))
            if not self.leads:
                parameter.data.copy_(values)

    def spread_json(self, value: Any = None) -> Any:
        text = bytearray(json.dumps(value).encode())
        size = int(self.spread(torch.tensor([len(text)])))
        text = text if self.leads else bytearray(size)
        self.spread(torch.frombuffer(text, dtype=torch.uint8))
        return json.loads(text)

    def _send(self, collective: Callable[[], object]) -> None:
        if self._group is None:  # torch would take that for the default group.
            raise LinkLost("the link to the other processes was closed after an error.")
        _attempt(collective)


def leads() -> bool:
    """Whether this is the first process. It may be asked before they meet."""
    return (dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))) == LEADER


def withdraw() -> None:
    """For a process that fails before it has a link: the others are waiting to make theirs."""
    with suppress(ValueError, RuntimeError, LinkLost):
        Link().close()


@contextmanager
def excused(distributed: bool | Link) -> Iterator[None]:
    """Around the checks that come before a call's link. Whoever lent a link will close it.

    Once the block has made a link, the others are no longer waiting for this process.
    """
    made = Link.made
    try:
        yield
    except Exception:
        if distributed and not isinstance(distributed, Link) and Link.made == made:
            withdraw()
        raise


def _attempt(collective: Callable[[], object]) -> None:
    try:
        collective()
        return
    except RuntimeError as error:
        cause = str(error)
    # Outside the handler: that traceback holds the group, and would keep its sockets open.
    raise LinkLost(f"another process failed or died ({cause}).")
