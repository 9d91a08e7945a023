"""Which parameters to tune."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from torch import nn

# Up to this many trainable numbers, the default is all of them.
SMALL_MODEL = 4_000_000
# Parameters with several axes that are no matrices of the feed-forward layer.
_ELSEWHERE = re.compile(
    r"attn|attention"
    r"|router|(\b|expert_)gate\.weight"  # They choose experts.
    r"|experts\.\w+_bias$"  # One row for each expert.
    r"|\b(mamba|altup|laurel|ple)\."  # Other parts of a block.
    r"|_hc\.|hyper_connection|layernorm\.mlp|per_layer_|conv\w*\.conv1d",  # Around the layer.
    re.IGNORECASE,
)


Default = Callable[[nn.Module, set[nn.Parameter]], set[nn.Parameter]]


def last_block(model: nn.Module, trainable: set[nn.Parameter]) -> set[nn.Parameter]:
    """All of a small model. Of a large one, the last block, so that the rest can be cached."""
    blocks = repeated_blocks(model)
    if size(trainable) <= SMALL_MODEL or len(blocks) < 2:
        return trainable
    return (set(feed_forward(blocks[-1])) & trainable) or trainable


def choose(
    model: nn.Module, patterns: str | Iterable[str] | None, default: Default = last_block
) -> dict[str, nn.Parameter]:
    """The parameters to tune, in the model's order and each tensor once."""
    if patterns is not None:
        chosen = _matching(model, patterns)
    elif trainable := {p for p in model.parameters() if p.requires_grad and p.numel()}:
        chosen = default(model, trainable)
    else:
        raise ValueError("no parameter has requires_grad=True; name those to tune with `params=`")
    named = {name: p for name, p in model.named_parameters() if p in chosen}
    starts = Counter((p.device, p.data_ptr()) for p in model.parameters() if p.numel())
    for name, parameter in named.items():
        if not parameter.is_floating_point():
            raise ValueError(f"{name} is {parameter.dtype}; only floating-point weights are tuned")
        if parameter.is_inference():
            raise ValueError(f"{name} was made under torch.inference_mode() and can't be changed")
        if starts[parameter.device, parameter.data_ptr()] > 1:
            raise ValueError(
                f"{name} shares its memory with another parameter; "
                "tie them as one (b.weight = a.weight), or leave them out with `params=`"
            )
    return named


def require_finite(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        values = parameter.detach()
        if not values.sum().isfinite() and not values.isfinite().all():
            raise ValueError(f"the model's parameter {name} holds NaN or infinity")


def _matching(model: nn.Module, patterns: str | Iterable[str]) -> set[nn.Parameter]:
    """A pattern takes its trainable matches, or its frozen ones if it has no others."""
    patterns = [patterns] if isinstance(patterns, str) else list(patterns)
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError("params takes glob patterns over named_parameters(), such as 'head.*'")
    named = list(model.named_parameters(remove_duplicate=False))
    chosen: set[nn.Parameter] = set()
    for pattern in patterns:
        matches = [p for name, p in named if fnmatchcase(name, pattern)]
        if not matches:
            some = ", ".join(name for name, _ in named[-4:])
            raise ValueError(f"the pattern {pattern!r} matches no parameter; names are like {some}")
        chosen.update([p for p in matches if p.requires_grad] or matches)
    return chosen


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The most numerous kind of stacked module among the kinds that hold much of the model."""
    kinds: dict[type, list[nn.Module]] = {}
    for stack in model.modules():
        if isinstance(stack, nn.ModuleList | nn.Sequential):
            for block in stack:
                if sum(p.ndim > 1 for p in block.parameters()) > 1:
                    kinds.setdefault(type(block), []).append(block)
    least = size(model.parameters()) / 5
    large = [b for b in kinds.values() if sum(size(m.parameters()) for m in b) >= least]
    return max(large, key=len, default=[])


def feed_forward(block: nn.Module) -> list[nn.Parameter]:
    matrices = {name: p for name, p in block.named_parameters() if p.ndim > 1}
    outside = [p for name, p in matrices.items() if not _ELSEWHERE.search(name)]
    return outside or list(matrices.values())


def size(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters)
