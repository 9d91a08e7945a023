"""Borrow a model: everything that pintune touches in passing is put back."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn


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


def _unwrap(stack: ExitStack, model: nn.Module) -> None:
    """accelerate leaves autocast around ``forward`` after training. No saved model has it."""
    for own in map(vars, model.modules()):
        if "_original_forward" in own and "forward" in own:
            stack.callback(own.__setitem__, "forward", own["forward"])
            own["forward"] = own["_original_forward"]


def _full_float32(stack: ExitStack, device: torch.device) -> None:
    """TF32 keeps 10 bits of a product's inputs: too few for Jacobians, or for close tolerances."""
    backends: Any = torch.backends
    switches = backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn
    if device.type == "cuda":
        switches = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    for switch in switches:
        if (before := switch.fp32_precision) in ("tf32", "bf16"):
            stack.callback(_lower_again, switch, before)
            switch.fp32_precision = "ieee"


def _lower_again(switch: Any, precision: str) -> None:
    switch.fp32_precision = "none"  # If the value was inherited, it must be so again.
    if switch.fp32_precision != precision:
        switch.fp32_precision = precision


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
