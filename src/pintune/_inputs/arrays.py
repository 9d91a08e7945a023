"""From what users pass to tensors of finite numbers."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

MASK = "attention_mask"
# Small arrays are copied, so that a caller may reuse them. Large ones are shared to save memory.
COPY_BELOW_BYTES = 32 * 2**20


def parts_of(x: Any) -> tuple[str, tuple[str, ...], dict[str, Any]]:
    """The structure of ``x``, its keys, and its arrays by the names that messages give them."""
    if isinstance(x, Mapping):
        if not all(isinstance(key, str) for key in x):
            raise ValueError("the keys of x must be strings: they name the model's arguments")
        structure, keys = "mapping", tuple(sorted(x))
        named = {f"x[{key!r}]": x[key] for key in keys}
    elif isinstance(x, tuple):
        structure, keys, named = "tuple", (), {f"x[{i}]": v for i, v in enumerate(x)}
    else:
        structure, keys, named = "tensor", (), {"x": x}
    if not named:
        raise ValueError("x holds no tensors")
    return structure, keys, named


def from_parts(structure: str, keys: Sequence[str], leaves: Sequence[Tensor]) -> Any:
    """The inverse of ``parts_of``."""
    if keys:
        return dict(zip(keys, leaves, strict=True))
    return tuple(leaves) if structure == "tuple" else leaves[0]


def as_samples(value: Any, name: str) -> Tensor:
    """``value`` as a tensor of finite numbers with samples along the first axis."""
    tensor = as_tensor(value, name)
    if tensor.ndim == 0:
        raise ValueError(f"{name} is a single number; it needs one entry per sample")
    require_finite(tensor, name)
    return tensor.clone() if tensor.nbytes < COPY_BELOW_BYTES else tensor


def as_tensor(value: Any, name: str) -> Tensor:
    tensor = value.detach() if isinstance(value, Tensor) else _from_array(value, name)
    if tensor.layout != torch.strided:
        raise ValueError(f"{name} is sparse; pass {name}.to_dense()")
    if tensor.is_complex():
        raise ValueError(f"{name} is complex; pass torch.view_as_real({name})")
    return tensor


def require_finite(tensor: Tensor, name: str, first_row: int = 0) -> None:
    # A sum is the quickest test. It can also overflow, so it only tells when to look closer.
    if tensor.is_floating_point() and not tensor.sum().isfinite():
        bad = (~tensor.isfinite()).reshape(len(tensor), -1).any(1).nonzero()
        if len(bad):
            raise ValueError(f"{name} has NaN or infinity in row {first_row + int(bad[0])}")


def require_equal_rows(named: Mapping[str, Any]) -> None:
    if len({len(part) for part in named.values()}) > 1:
        counts = ", ".join(f"{name} has {len(part)}" for name, part in named.items())
        raise ValueError(f"the parts of x differ in their number of rows: {counts}")


def padded(sequences: Tensor, width: int, fill: Tensor | None = None) -> Tensor:
    """Cut, or filled with ``fill`` or zeros, to ``width`` tokens."""
    given = sequences.shape[1]
    result = torch.nn.functional.pad(sequences, [0, 0] * (sequences.ndim - 2) + [0, width - given])
    if fill is not None:
        result[:, given:] = fill.to(result.device)
    return result


def one_each(name: str, values: Any, count: int | None = None, of: str = "rows") -> list[Any]:
    """A list of texts or the like, with ``count`` entries."""
    if isinstance(values, str) or not hasattr(values, "__len__"):
        raise ValueError(f"{name} must be a list, even of one")
    if count is not None and len(values) != count:
        raise ValueError(f"{name} must be a list with one entry for each of the {count} {of}")
    return list(values)


def _from_array(value: Any, name: str) -> Tensor:
    if isinstance(value, list) and any(isinstance(v, Tensor) and v.ndim for v in value):
        raise ValueError(
            f"{name} is a list of tensors; use torch.stack for samples, "
            "or a tuple for several arguments of the model"
        )
    try:
        array = np.asarray(value, order="C")
    except ValueError as error:
        raise ValueError(f"the rows of {name} differ in length; pad them") from error
    if array.dtype.kind not in "biufc":
        raise ValueError(
            f"{name} must hold numbers, not {array.dtype} values; "
            "tokenize texts and turn class names into indices first"
        )
    with warnings.catch_warnings():
        # torch warns of read-only arrays such as memory maps. Nothing writes to these.
        warnings.simplefilter("ignore", UserWarning)
        return torch.from_numpy(array)
