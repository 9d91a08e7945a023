"""A model's other files, such as its licence and its card. They go on to the next folder."""

import shutil
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path

from pintune._cli.console import note
from pintune._cli.formats.cells import listed
from pintune._cli.huggingface.checkpoint import ADAPTER, MARKS, Checkpoint, is_on_hub, optional_file
from pintune._cli.store.folder import REPORT
from pintune._cli.store.history import INSIDE, SUFFIX
from pintune._cli.store.model_note import NOTE

CARD = "README.md"


def _ending(endings: str) -> list[str]:
    return [f"*.{ending}" for ending in endings.split()]


# Other copies of the old weights, what their training left, and what is written anew.
_OUTDATED = [
    *_ending(
        "safetensors bin pt pth ckpt pkl h5 keras msgpack ot pb tflite gguf ggml nemo mlmodel"
    ),
    *_ending("onnx onnx_data onnx.data ort engine plan llamafile index.json zip tar gz pyc"),
    *(f"{name}/*" for name in ("onnx", "openvino", "coreml", "original", "runs", "checkpoint-*")),
    *("*.tfevents.*", "trainer_state.json", "*_results.json", "openvino_*", "*.mlpackage/*"),
    *("config.json", "*/config.json", NOTE, REPORT, f"{INSIDE}/*", f"*{SUFFIX}/*"),
]
_ROWS = [*_ending("csv tsv jsonl ndjson parquet pq arrow xls* conll* iob* bio npy npz ipynb log")]
_ROWS += ["*predictions*", "*_results*.txt"]
# These may be the card's pictures and samples, or the user's own.
_DOUBTFUL = ["*/*", *_ending("jp*g jfif png webp bmp gif tif* p[pg]m avif hei? wav flac ogg mp3")]


def carry_over(source: str, folder: Path, given: Collection[str]) -> None:
    """Copy what ``folder`` lacks, unless a fix outdates it or it may hold the user's rows.

    ``given`` are the names of files that pins were read from.
    """
    home = _downloaded(source) if is_on_hub(source) else Path(source)
    card = (home / CARD).read_bytes() if (home / CARD).is_file() else b""
    withheld = []
    for path in sorted(home.rglob("*")):
        name = path.relative_to(home).as_posix()
        hidden = "/." in f"/{name}" and name != ".gitattributes"
        if hidden or not path.is_file() or (folder / name).exists() or _among(name, _OUTDATED):
            continue
        wanted = name.encode(errors="replace") in card or _among(name, ["licen[cs]e*"])
        if path.name in given or _among(name, _ROWS) or (_among(name, _DOUBTFUL) and not wanted):
            withheld.append(name)
        else:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)
    if withheld and not is_on_hub(source):
        note(f"did not copy {listed(withheld, 5)} from {source}: that may be your data")
    if card and (base := _local_base(folder)):  # PEFT writes it into the card that it makes.
        (folder / CARD).write_bytes(card.replace(str(base).encode(), base.name.encode()))


def _among(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in patterns)


def _downloaded(name: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return Path(snapshot_download(name, ignore_patterns=_OUTDATED + _ROWS))
    except LocalEntryNotFoundError:
        note(f"the Hub can't be reached, so only the cached files of {name} are copied")
        cached = (optional_file(name, file) for file in MARKS)
        return next(filter(None, cached)).parent


def _local_base(folder: Path) -> Path | None:
    base = Path(Checkpoint(str(folder)).base) if (folder / ADAPTER).is_file() else Path()
    return base if base.is_absolute() else None
