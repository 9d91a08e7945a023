"""The runtimes that have names. The command line imports this before it has need of torch."""

import importlib.util
import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pintune._runtimes.served import Served


@dataclass(frozen=True)
class Named:
    home: str
    title: str
    caveat: str
    extra: str = ""
    file: str = ""  # Its place in a folder, if it isn't made anew from the checkpoint.


EXTRAS = {"onnx": ("onnxruntime", "onnx", "onnxscript"), "torchao": ("torchao",)}
_OTHER_QUANTISERS = "another quantiser, group size or kernel, such as bitsandbytes, GPTQ or GGUF"
NAMED = {
    "onnx": Named(
        "onnx:Onnx",
        "ONNX Runtime",
        "another export or execution provider",
        "onnx",
        "onnx/model.onnx",
    ),
    "onnx-int8": Named(
        "onnx:Onnx",
        "ONNX Runtime in int8",
        "another CPU's int8 kernels, or batch sizes above 1, as dynamic quantisation takes its "
        "scales from the whole batch",
        "onnx",
        "onnx/model_quantized.onnx",
    ),
    "int8": Named("quantised:Quantised", "torchao's int8", _OTHER_QUANTISERS, "torchao"),
    "int4": Named("quantised:Quantised", "torchao's int4", _OTHER_QUANTISERS, "torchao"),
    "bf16": Named("quantised:Quantised", "bfloat16", "another device's bfloat16 kernels"),
}


def require_installed(name: str) -> Named:
    if name not in NAMED:
        raise ValueError(f"{name!r} is no runtime; they are {', '.join(NAMED)}")
    for package in EXTRAS.get(NAMED[name].extra, ()):
        if importlib.util.find_spec(package) is None:
            raise ValueError(
                f"{name} needs {package}: install the extra, with "
                f'pip install ".[{NAMED[name].extra}]" in a checkout of pintune'
            )
    return NAMED[name]


def runtime_named(name: str) -> "Served":
    return pkgutil.resolve_name(f"pintune._runtimes.{require_installed(name).home}")(name)


def not_promised(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(NAMED[name].caveat for name in names if name in NAMED))


def reader_of(path: object) -> str | None:
    """The runtime whose files end as ``path`` does."""
    ending = Path(str(path)).suffix.lower()
    return next((name for name, own in NAMED.items() if ending and own.file.endswith(ending)), None)
