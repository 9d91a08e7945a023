"""What users write for ``serve=``."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from pintune._runtimes.names import NAMED, require_installed, runtime_named
from pintune._runtimes.onnx import OnnxFile
from pintune._runtimes.quantised import Narrowed, narrowed
from pintune._runtimes.served import Converted, Served

Item = str | os.PathLike | Callable[[nn.Module], Any]
Serve = Item | Sequence[Item] | None


def runtimes(serve: Serve, *, files: bool = False) -> list[Served]:
    """With ``files``, an item may also be the path of an ONNX file."""
    found: dict[str, Served] = {}
    for number, item in enumerate(serve if isinstance(serve, list | tuple) else [serve]):
        if isinstance(item, str | os.PathLike) and str(item).lower().endswith(".onnx"):
            if not files:
                raise ValueError(f"serve: {item} can't follow a change of weights; name 'onnx'")
            require_installed("onnx")
            found[str(item)] = OnnxFile(str(item), Path(item))
        elif isinstance(item, str):
            found[item] = runtime_named(item)
        elif callable(item) and not isinstance(item, nn.Module):
            found[f"serve[{number}]"] = Converted(f"serve[{number}]", item)
        elif item is not None:
            raise ValueError(
                f"serve takes the names {', '.join(NAMED)}, or functions from the model to a "
                f"callable on batches; got {type(item).__name__}"
            )
    return list(found.values())


def as_served(model: nn.Module, name: str) -> nn.Module:
    """A copy of ``model`` in ``"int8"``, ``"int4"`` or ``"bf16"``, just as ``serve=`` checks it."""
    if not isinstance(runtime_named(name), Narrowed):
        raise ValueError(f"{name} is a file; get it from result.served[{name!r}].save(path)")
    return narrowed(model, name).eval()
