"""``verify``: a checkpoint in its runtimes, an ONNX file, or a file of predictions."""

import json
import math
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pintune._cli.flags import served
from pintune._cli.formats.foreign import explained
from pintune._cli.operations.answered import broken_in
from pintune._cli.operations.checking import Broken, Checked, stored_in
from pintune._cli.operations.model import Model
from pintune._cli.store.folder import has_ledger, read_ledger
from pintune._cli.store.pin_lines import pin_record
from pintune._runtimes.base import Runtime
from pintune._runtimes.names import runtime_named
from pintune._runtimes.serving import runtimes

_SERVE = "If it is this model in another runtime, pintune fix --serve makes the pins hold there."


@dataclass(frozen=True)
class Verified:
    model: Model
    broken: Sequence[Broken]
    runtimes: Sequence[str]
    advice: str = _SERVE
    cautions: Sequence[str] = ()


def verify(args: Namespace) -> Verified:
    if args.predictions is not None:
        if args.serve or (args.model is None) == (args.pins is None):
            raise ValueError("--predictions takes --pins DIR, and no model or --serve")
        model = _owner(args.pins or args.model, args)
        return Verified(model, broken_in(model, args.predictions), [args.predictions])
    if args.model is None:
        raise ValueError("name a MODEL to verify, or a file of --predictions")
    onnx = args.model.lower().endswith(".onnx") and not Path(args.model).is_dir()
    return _file(Path(args.model), args) if onnx else _checkpoint(args.model, args)


def record(broken: Broken) -> dict[str, Any]:
    said, margin = broken.said, broken.margin if math.isfinite(broken.margin) else None
    found = {"prediction": said.text, "probability": said.probability, "margin": margin}
    return pin_record(broken.pin) | found | {"runtime": broken.runtime}


def _owner(folder: str, args: Namespace) -> Model:
    return Model.open(folder, args, read_ledger(folder))


def _checkpoint(name: str, args: Namespace) -> Verified:
    if args.pins is None and not has_ledger(name):
        raise ValueError(f"{name} is not a folder with pins; name one with --pins DIR")
    ledger = read_ledger(name if args.pins is None else args.pins)
    own = ledger if args.pins is None else read_ledger(name) if has_ledger(name) else None
    stored = own.serve if own else ()
    names = served(args, stored)
    model = Model.open(name, args, ledger)
    places = [stored_in(Path(name), n) if n in stored else runtime_named(n) for n in names]
    checked = Checked(model.task, ledger.pins, [None, *places])
    broken = checked.broken()
    flags = "".join(f" --serve {n}" for n in names if any(own.runtime == n for own in broken))
    advice = f"To mend them, pass the folder with the pins to pintune fix{flags} as --learn."
    return Verified(model, broken, [Runtime.name, *names], advice, checked.cautions)


def _file(path: Path, args: Namespace) -> Verified:
    """The folder with the pins says how inputs are encoded, and what the outputs mean."""
    if not path.is_file():
        raise ValueError(f"{path}: no such file")
    homes = path.absolute().parents[:2]
    folder = args.pins or next((str(home) for home in homes if has_ledger(home)), None)
    if folder is None or args.serve:
        raise ValueError("an ONNX file takes --pins DIR, and no --serve")
    if (beside := _labels(homes)) and (own := _labels([Path(folder)])) and beside != own:
        raise ValueError(
            f"the config.json beside {path} has other labels than {folder}, whose tokenizer and "
            "labels would be used. Run it yourself, and verify --predictions"
        )
    model = _owner(folder, args)
    checked = Checked(model.task, model.ledger.pins, runtimes(path, files=True))
    return Verified(model, checked.broken(), [str(path)])


def _labels(folders: Sequence[Path]) -> Any:
    for path in (folder / "config.json" for folder in folders):
        if path.is_file():
            with explained(f"cannot read {path}"):
                return json.loads(path.read_bytes()).get("id2label")
    return None
