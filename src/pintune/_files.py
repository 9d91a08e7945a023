"""Versioned files of tensors and JSON. Nothing in them is ever unpickled or run."""

import hashlib
import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

FilePath = str | os.PathLike[str]
KEY = "pintune"


def save(path: FilePath, kind: str, version: int, body: Any, tensors: Mapping[str, Tensor]) -> None:
    """One safetensors file with ``body`` in its header. It appears whole or not at all."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    header = json.dumps(
        {"format": kind, "version": version, "body": body, "sha256": digest(tensors)}
    )
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
    try:
        save_file({k: v.cpu().contiguous() for k, v in tensors.items()}, partial, {KEY: header})
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    except SafetensorError as error:
        raise OSError(f"can't write {target}: {error}") from error
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def opened(path: FilePath, kind: str, newest: int) -> Iterator[tuple[Any, dict[str, Tensor]]]:
    """The body and tensors of a file. What goes wrong in making sense of them names the file."""
    if Path(path).is_dir():
        raise ValueError(f"{path} is a folder, not a pintune {kind} file")
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get(KEY, "{}"))
            if header.get("format") != kind:
                raise ValueError(f"it holds {header.get('format', 'something else')}")
            if header["version"] > newest:
                raise ValueError(
                    f"its format version {header['version']} is newer than {newest}; "
                    "upgrade pintune"
                )
            names = file.keys()
            # Copies, so that nothing depends on the file once it is closed.
            tensors = {name: file.get_tensor(name).clone() for name in names}
        if digest(tensors) != header["sha256"]:
            raise ValueError("it is damaged: its tensors don't match their checksum")
        yield header["body"], tensors
    except ValueError as error:
        raise ValueError(f"can't read {path} as a pintune {kind} file: {error}") from error
    except (SafetensorError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged, or not a pintune {kind} file: {error}") from error


def raw_bytes(tensor: Tensor) -> Tensor:
    """A tensor's bits, as a flat ``uint8`` tensor on the CPU."""
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)


def digest(tensors: Mapping[str, Tensor]) -> str:
    """SHA-256 of the names, dtypes, shapes and bits."""
    total = hashlib.sha256()
    for name in sorted(tensors):
        tensor = tensors[name]
        total.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}\n".encode())
        total.update(raw_bytes(tensor).numpy().data)
    return total.hexdigest()
