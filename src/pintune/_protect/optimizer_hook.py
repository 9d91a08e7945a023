"""Hear of any optimizer's step just before it is taken, when its gradients are final."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle


def listen(method: Callable[[Optimizer], None]) -> RemovableHandle:
    """Call a bound ``method`` until the handle is removed, without keeping its object alive."""
    reference = weakref.WeakMethod(method)

    def hook(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        listener = reference()
        if listener is None:
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure) or isinstance(optimizer, LBFGS):
            return listener(optimizer)

        def closure_then_listener() -> Any:
            loss = closure()
            listener(optimizer)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": closure_then_listener}
        return (args[0], closure_then_listener, *args[2:]), kwargs

    return register_optimizer_step_pre_hook(hook)
