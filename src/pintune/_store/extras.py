"""A model's other files, such as its licence and its card. They go on to the next folder."""

import re
import shutil
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from pintune._formats.cells import listed
from pintune._huggingface.checkpoint import (
    ADAPTER,
    MARKS,
    MODULES,
    Checkpoint,
    is_on_hub,
    optional_file,
    without_bars,
)
from pintune._notes import note
from pintune._store.folder import REPORT
from pintune._store.history import INSIDE, SUFFIX
from pintune._store.model_note import NOTE

CARD = "README.md"


def _ending(endings: str) -> list[str]:
    return [f"*.{ending}" for ending in endings.split()]


# Other copies of the old weights, what their training left, and what is written anew.
_OUTDATED = [
    *("pytorch_model*", "tf_model*", "flax_model*", "rust_model*", "model.*", "model-*"),
    *("adapter_model.*", "optimizer.*", "scheduler.*", "rng_state*", "training_args.bin"),
    *_ending("onnx onnx_data onnx.data ort gguf ggml tflite mlmodel llamafile index.json pyc"),
    *(f"{name}/*" for name in ("onnx", "openvino", "coreml", "original", "runs", "checkpoint-*")),
    *("*.tfevents.*", "trainer_state.json", "*_results.json", "openvino_*", "*.mlpackage/*"),
    *("config.json", "*/config.json", NOTE, REPORT, f"{INSIDE}/*", f"*{SUFFIX}/*"),
]
# These may be old weights too, or the user's rows.
_OPAQUE = _ending("safetensors bin pt pth ckpt pkl h5 keras msgpack pb nemo engine zip tar gz")
_ROWS = _ending("csv tsv jsonl ndjson parquet pq arrow xls* conll* iob* bio npy npz ipynb")
_ROWS += [*_ending("log out db sqlite* htm*"), "*predictions*", "*_results*.txt"]
_SPLITS = "train dev test valid val eval data rows pins fixes mistakes keep holdout regression"
_ROWS += [f"{name}{rest}" for name in _SPLITS.split() for rest in (".*", "[_-]*.txt")]
# These may be the card's pictures and samples, or the user's own.
_DOUBTFUL = ["*/*", *_ending("jp*g jfif png webp bmp gif tif* p[pg]m avif hei? wav flac ogg mp3")]
_SOUGHT = 200  # Pinned texts that the files are searched for.


def carry_over(source: str, folder: Path, given: Collection[str], texts: Sequence[str]) -> None:
    """Copy what ``folder`` lacks, unless a fix outdates it or it may hold the user's rows.

    ``given`` are the names of files that pins were read from, and ``texts`` the pins' inputs.
    """
    home = _downloaded(source) if is_on_hub(source) else Path(source)
    card = (home / CARD).read_bytes() if (home / CARD).is_file() else b""
    long = [text.encode(errors="replace") for text in texts if len(text.split()) > 2]
    sought, withheld = long[:: len(long) // _SOUGHT + 1], []
    for path in sorted(home.rglob("*")):
        name = path.relative_to(home).as_posix()
        hidden = "/." in f"/{name}" and name != ".gitattributes"
        if hidden or not path.is_file() or (folder / name).exists() or _among(name, _OUTDATED):
            continue
        wanted = name.encode(errors="replace") in card or _among(name, ["licen[cs]e*"])
        risky = _among(name, _OPAQUE + _ROWS) or (_among(name, _DOUBTFUL) and not wanted)
        if risky or path.name in given or (name not in (CARD, MODULES) and _has_rows(path, sought)):
            withheld.append(name)
        else:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)
    if withheld and not is_on_hub(source):
        note(
            f"did not copy {listed(withheld)} from {source}: that may be your data, or old weights"
        )
    if card and (base := _local_base(folder)):  # PEFT writes it into the card that it makes.
        (folder / CARD).write_bytes(card.replace(str(base).encode(), base.name.encode()))


def _has_rows(path: Path, sought: Sequence[bytes]) -> bool:
    """Whether it starts as a JSON table does, or has any of those texts in its first megabyte."""
    with path.open("rb") as file:
        start = file.read(1 << 20)
    table = re.match(rb'\s*(\[\s*[\[{]|\{.*\}\s*\n\s*\{|\{[^{]*"data"\s*:\s*\[)', start)
    return bool(table and path.suffix == ".json") or any(text in start for text in sought)


def _among(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in patterns)


def _downloaded(name: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        with without_bars():
            return Path(snapshot_download(name, ignore_patterns=_OUTDATED + _OPAQUE + _ROWS))
    except LocalEntryNotFoundError:
        note(f"the Hub can't be reached, so only the cached files of {name} are copied")
        cached = (optional_file(name, file) for file in MARKS)
        return next(filter(None, cached)).parent


def _local_base(folder: Path) -> Path | None:
    base = Path(Checkpoint(str(folder)).base) if (folder / ADAPTER).is_file() else Path()
    return base if base.is_absolute() else None
