"""``verify``: a checkpoint in its runtimes, an ONNX file, or a file of predictions."""

import json
import math
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pintune._cli.flags import NO_RUNTIME, served
from pintune._cli.formats.foreign import explained
from pintune._cli.operations.answered import broken_in
from pintune._cli.operations.checking import Broken, Checked, stored_in
from pintune._cli.operations.model import Model
from pintune._cli.operations.serving import require_current
from pintune._cli.operations.sources import read_judging
from pintune._cli.operations.tensors import held_to_saved
from pintune._cli.store.history import has_pins, model_of, own_ledger, read_history
from pintune._cli.store.model_note import exports_in
from pintune._cli.store.pin_lines import pin_record
from pintune._runtimes.base import Runtime
from pintune._runtimes.names import NAMED
from pintune._runtimes.serving import runtimes

_SERVE = "If it is this model in another runtime, pintune fix --serve makes the pins hold there."


@dataclass(frozen=True)
class Verified:
    model: Model
    broken: Sequence[Broken]
    runtimes: Sequence[str]
    advice: str = _SERVE
    cautions: Sequence[str] = ()
    calls: Sequence[str] = ()


def verify(args: Namespace) -> Verified:
    given = [*dict.fromkeys(args.pins or ())]
    files = [name for name in given if _is_file(name)]
    if len(given) > max(1, len(files)):
        raise ValueError("--pins takes one folder of pins, or any number of labelled files")
    if args.confidence is not None and not (files and 0 < args.confidence < 1):
        raise ValueError(
            "--confidence is between 0 and 1, and for --pins FILE; a folder has its own"
        )
    args.pins = None if files or not given else given[0]
    if args.predictions is not None:
        if args.serve or files or (args.model is None) == (args.pins is None):
            raise ValueError("--predictions takes --pins DIR, and no model or --serve")
        model = _owner(args.pins or args.model, args)
        broken, calls = broken_in(model, args.predictions), ["the call that gave those answers"]
        return Verified(model, broken, [args.predictions], calls=calls)
    if args.model is None:
        raise ValueError("name a MODEL to verify, or a file of --predictions")
    if any(name.lower().endswith(".safetensors") for name in files):
        return _tensors(args.model, files, args)
    if args.model.lower().endswith(".onnx") and not Path(args.model).is_dir():
        return _exported(Path(args.model), files, args)
    return _checkpoint(args.model, files, args)


def record(broken: Broken) -> dict[str, Any]:
    said, margin = broken.said, broken.margin if math.isfinite(broken.margin) else None
    found = {"prediction": said.text, "probability": said.probability, "margin": margin}
    return pin_record(broken.pin) | found | {"runtime": broken.runtime}


def _owner(folder: str, args: Namespace) -> Model:
    return Model.open(model_of(folder), args, read_history(folder, args.history))


def _is_file(name: str) -> bool:
    """Or a folder of images. A model's folder that lacks pins is neither."""
    marks = ("config.json", "adapter_config.json", "modules.json", "table_model.json")
    if Path(name).is_dir():
        return not (has_pins(name) or any(Path(name, mark).is_file() for mark in marks))
    return Path(name).is_file() or bool(Path(name).suffix)


def _held_to(name: str, files: Sequence[str], args: Namespace) -> Model:
    """The model, with the rows of ``files`` in place of its own pins."""
    model = Model.open(model_of(name), args, file=files[0], history=args.history)
    if args.confidence and not model.task.probabilistic:
        raise ValueError(f"--confidence is for models that choose labels, and {name} does not")
    pins = model.task.respelt(read_judging(model, files, main=True))
    pins = [replace(pin, confidence=args.confidence or 0.0) for pin in pins]
    model.ledger = replace(model.ledger, pins=pins)
    return model


def _checkpoint(name: str, files: Sequence[str], args: Namespace) -> Verified:
    name, watched = model_of(name), () if NO_RUNTIME in args.serve else NAMED
    require_current(name, watched)
    if not (files or args.pins or args.history or has_pins(name)):
        raise ValueError(f"{name} is not a folder with pins; name one with --pins DIR, or a file")
    if files:
        model = _held_to(name, files, args)
    else:
        model = Model.open(name, args, read_history(args.pins or name, args.history))
    own = own_ledger(name, None, needed=False) if args.pins else model.ledger
    require_current(name, watched, model.task)
    names = served(args, stored := own.serve if own else ())
    places = [stored_in(Path(name), n, [*stored, *exports_in(Path(name))]) for n in names]
    checked = Checked(model.task, model.ledger.pins, [None, *places])
    broken = checked.broken()
    flags = "".join(f" --serve {n}" for n in names if any(own.runtime == n for own in broken))
    source = "the file" if files else "the folder with the pins"
    advice = f"To mend them, pass {source} to pintune fix{flags} as --learn."
    return Verified(model, broken, [Runtime.name, *names], advice, checked.cautions, checked.calls)


def _tensors(name: str, files: Sequence[str], args: Namespace) -> Verified:
    if files[1:] or args.confidence:
        raise ValueError("a file from save_pins takes no other --pins, and has its own confidence")
    model = Model.open(name := model_of(name), args, history=args.history)
    require_current(name, () if NO_RUNTIME in args.serve else NAMED, model.task)
    names = served(args, model.ledger.serve)
    places = [stored_in(Path(name), own, model.ledger.serve) for own in names]
    broken, found = held_to_saved(model, files[0], [None, *places])
    advice = "To mend them, pass them to pintune.tune as fixes."
    return Verified(model, broken, [Runtime.name, *names], advice, found.cautions, found.calls)


def _exported(path: Path, files: Sequence[str], args: Namespace) -> Verified:
    """A folder says how inputs are encoded, and what the outputs mean."""
    if not path.is_file():
        raise ValueError(f"{path}: no such file")
    homes = path.absolute().parents[:2]
    fitting = (h for h in homes if has_pins(h) or (files and (h / "config.json").is_file()))
    folder = args.pins or next(map(str, fitting), None)
    if folder is None or args.serve:
        raise ValueError("an ONNX file takes --pins DIR, and no --serve")
    if (beside := _labels(homes)) and (own := _labels([Path(folder)])) and beside != own:
        raise ValueError(
            f"the config.json beside {path} has other labels than {folder}, whose tokenizer and "
            "labels would be used. Run it yourself, and verify --predictions"
        )
    model = _held_to(folder, files, args) if files else _owner(folder, args)
    checked = Checked(model.task, model.ledger.pins, runtimes(path, files=True))
    calls = ["ONNX Runtime on the CPU, with each input alone"]
    return Verified(model, checked.broken(), [str(path)], calls=calls)


def _labels(folders: Sequence[Path]) -> Any:
    for path in (folder / "config.json" for folder in folders):
        if path.is_file():
            with explained(f"cannot read {path}"):
                return json.loads(path.read_bytes()).get("id2label")
    return None
