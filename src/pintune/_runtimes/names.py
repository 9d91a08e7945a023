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
    given: bool = False  # That file is a copy of one that the user gives.
    writers: bool = True  # It serves models that write text,
    others: bool = True  # and those that don't.


EXTRAS = {
    "onnx": ("onnxruntime", "onnx", "onnxscript"),
    "regions": ("vnnlib", "onnx", "onnxruntime"),
    "torchao": ("torchao",),
    "server": ("openai",),
    "gguf": ("gguf", "openai"),
}
_OTHER_QUANTISERS = "another quantiser, group size or kernel, such as bitsandbytes, GPTQ or GGUF"
NAMED = {
    "onnx": Named(
        "_runtimes.onnx:Onnx",
        "ONNX Runtime",
        "another export or execution provider",
        "onnx",
        "onnx/model.onnx",
        writers=False,
    ),
    "onnx-int8": Named(
        "_runtimes.onnx:Onnx",
        "ONNX Runtime in int8",
        "another CPU's int8 kernels, or batch sizes above 1, as dynamic quantisation takes its "
        "scales from the whole batch",
        "onnx",
        "onnx/model_quantized.onnx",
        writers=False,
    ),
    "int8": Named("_runtimes.quantised:Quantised", "torchao's int8", _OTHER_QUANTISERS, "torchao"),
    "int4": Named("_runtimes.quantised:Quantised", "torchao's int4", _OTHER_QUANTISERS, "torchao"),
    "bf16": Named("_runtimes.quantised:Quantised", "bfloat16", "another device's bfloat16 kernels"),
    "merged": Named(
        "_runtimes.merged:Merged",
        "PyTorch with the adapter merged",
        "another server's kernels for adapters, such as vLLM's",
    ),
    "gguf": Named(
        "_language.servers.llama_cpp:Gguf",
        "llama.cpp at temperature 0",
        "sampling, a penalty on repeats, another build or processor, or a cache of prompts in "
        "another state than the two that were tried",
        "gguf",
        "model.gguf",
        given=True,
        others=False,
    ),
}


def require_installed(name: str) -> Named:
    if name not in NAMED:
        raise ValueError(f"{name!r} is no runtime; they are {', '.join(NAMED)}")
    require_extra(name, NAMED[name].extra)
    return NAMED[name]


def require_extra(what: str, extra: str) -> None:
    for package in EXTRAS.get(extra, ()):
        if importlib.util.find_spec(package) is None:
            raise ValueError(
                f"{what} needs {package}: install the extra, with "
                f'pip install ".[{extra}]" in a checkout of pintune'
            )


def runtime_named(name: str) -> "Served":
    return pkgutil.resolve_name(f"pintune.{require_installed(name).home}")(name)


def not_promised(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(NAMED[name].caveat for name in names if name in NAMED))


def reader_of(path: object) -> str | None:
    """The runtime whose files end as ``path`` does."""
    ending = Path(str(path)).suffix.lower()
    return next((name for name, own in NAMED.items() if ending and own.file.endswith(ending)), None)
