"""Borrow a model: everything that pintune touches in passing is put back."""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction


def device_of(model: nn.Module) -> torch.device:
    first = next(chain(model.parameters(), model.buffers()), None)
    return torch.device("cpu") if first is None else first.device


def finish(action: Callable[[], None]) -> None:
    """Run a repeatable ``action`` to its end, even if Ctrl-C arrives meanwhile."""
    try:
        action()
    except KeyboardInterrupt:
        finish(action)
        raise


@contextmanager
def borrowed(model: nn.Module, tuned: Sequence[nn.Parameter] = ()) -> Iterator[None]:
    """Eval mode, with gradients for ``tuned`` alone and recorded only on request.

    Flags, buffers and random state are as before when the block ends. ``.grad`` is never written.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if any(map(nn.parameter.is_lazy, chain(model.parameters(), model.buffers()))):
        raise ValueError("the model has lazy layers with no weights yet; run it once first")
    if any(getattr(vars(m).get("_hf_hook"), "offload", False) for m in model.modules()):
        raise ValueError(
            "the model's weights are offloaded, so they can't be read or changed in place; load "
            "it with a device_map that keeps every layer in memory"
        )
    if len(devices := {str(parameter.device) for parameter in tuned}) > 1:
        raise ValueError(
            f"the parameters to tune lie on {' and '.join(sorted(devices))}; name some on one "
            "device with `params=`"
        )
    if torch.get_default_device().type != "cpu":
        raise ValueError(
            "pintune keeps its own tensors on the CPU, and needs that as the default device; "
            "make the pins and the call inside `with torch.device('cpu'):`"
        )
    device = device_of(model)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        accelerators = [] if device.type == "cpu" else [device]
        stack.enter_context(torch.random.fork_rng(accelerators, device_type=device.type))
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        _full_float32(stack, device)
        _unwrap(stack, model)
        _no_reentrant_checkpoints(stack)
        if "torch._dynamo" in sys.modules:
            # A compiled model would be compiled again for every batch size, and hides its graph.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        chosen = set(tuned)
        stack.callback(finish, _restorer(model, chosen))
        model.eval()
        for parameter in model.parameters():
            if parameter.requires_grad != (parameter in chosen):
                parameter.requires_grad_(parameter in chosen)
        yield


@contextmanager
def tuning_only(model: nn.Module, parameters: Collection[Tensor]) -> Iterator[None]:
    """Of a borrowed model's tuned parameters. The others are then neither widened nor taped."""
    chosen = {*parameters}
    others = [own for own in model.parameters() if own.requires_grad and own not in chosen]
    try:
        for parameter in others:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in others:
            parameter.requires_grad_()


def _unwrap(stack: ExitStack, model: nn.Module) -> None:
    """accelerate leaves autocast around ``forward`` after training. No saved model has it."""
    for own in map(vars, model.modules()):
        if "_original_forward" in own and "forward" in own:
            stack.callback(own.__setitem__, "forward", own["forward"])
            own["forward"] = own["_original_forward"]


def _no_reentrant_checkpoints(stack: ExitStack) -> None:
    """They hide their graph and refuse ``autograd.grad``. Run plainly, they give the same."""
    if "apply" not in vars(CheckpointFunction):
        stack.callback(delattr, CheckpointFunction, "apply")
        setattr(CheckpointFunction, "apply", lambda run, _, *args: run(*args))  # noqa: B010


def _full_float32(stack: ExitStack, device: torch.device) -> None:
    """TF32 keeps 10 bits of a product's inputs: too few for Jacobians, or for close tolerances.

    torch has old switches and new ones, and reading an old one raises unless they agree. So the
    old ones go first, and set the new. If they can't be read, the user has set only the new.
    """
    backends: Any = torch.backends
    cpu = backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn
    cuda = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    for switch in cpu + cuda:
        stack.callback(_set_again, switch, switch.fp32_precision)
    with suppress(RuntimeError):
        if (before := torch.get_float32_matmul_precision()) != "highest":
            stack.callback(torch.set_float32_matmul_precision, before)
            torch.set_float32_matmul_precision("highest")
    with suppress(RuntimeError):
        if device.type == "cuda" and backends.cudnn.allow_tf32:
            stack.callback(setattr, backends.cudnn, "allow_tf32", True)
            backends.cudnn.allow_tf32 = False
    for switch in cuda if device.type == "cuda" else cpu:
        if switch.fp32_precision in ("tf32", "bf16"):
            switch.fp32_precision = "ieee"


def _set_again(switch: Any, precision: str) -> None:
    for value in ("none", precision):  # If it was inherited, it must be so again.
        if switch.fp32_precision != precision:
            switch.fp32_precision = value


def _restorer(model: nn.Module, tuned: set[nn.Parameter]) -> Callable[[], None]:
    modes = [(module, module.training) for module in model.modules()]
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    # An embedding with max_norm rewrites its weight as it runs.
    buffers += [
        (module, "weight", module.weight, module.weight.detach().clone())
        for module in model.modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag)
        and module.max_norm is not None
        and module.weight not in tuned
    ]

    def restore() -> None:
        # Through train() first: some layers do more there than set the flag.
        model.train(modes[0][1])
        for module, training in modes:
            if module.training != training:
                module.train(training)
        for module, name, buffer, saved in buffers:
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
            if buffer.shape != saved.shape:
                buffer.data = saved
            elif buffer.layout == torch.strided and not torch.equal(buffer, saved):
                buffer.data.copy_(saved)
        for parameter, flag in flags:
            if parameter.requires_grad != flag:
                with torch.inference_mode(parameter.is_inference()):
                    parameter.requires_grad_(flag)

    return restore


def read(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [parameter.detach().clone() for parameter in parameters]


def write(parameters: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """Set values in place, so that optimizers and tied layers keep their tensors."""
    for parameter, value in zip(parameters, values, strict=True):
        parameter.data.copy_(value)
    # Autocast would go on using its casts of the old values.
    torch.clear_autocast_cache()
