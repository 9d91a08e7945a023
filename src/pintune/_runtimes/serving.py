"""What users write for ``serve=``."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from pintune._runtimes.names import NAMED, reader_of, runtime_named
from pintune._runtimes.served import Converted, Served

Item = str | os.PathLike | Callable[[nn.Module], Any]
Serve = Item | Sequence[Item] | None


def runtimes(serve: Serve, *, files: bool = False) -> list[Served]:
    """With ``files``, an item may also be the path of an exported file."""
    found: dict[str, Served] = {}
    for number, item in enumerate(serve if isinstance(serve, list | tuple) else [serve]):
        if isinstance(item, str | os.PathLike) and (reader := reader_of(item)):
            if files:
                found[str(item)] = runtime_named(reader).on_file(str(item), Path(item))
            elif NAMED[reader].given:
                found[reader] = runtime_named(reader).starting_from(Path(item), ())
            else:
                raise ValueError(f"serve: {item} can't follow a change of weights; name a runtime")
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
    return runtime_named(name).copy_of(model).eval()
