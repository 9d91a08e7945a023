"""``verify``: a checkpoint in its runtimes, an exported file, or a server's predictions."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pintune._checks import require_probability, texts
from pintune._errors import explained
from pintune._formats.cells import counted
from pintune._formats.table import Source
from pintune._language.servers.client import AT_ZERO, Remote, Server
from pintune._notes import note
from pintune._pins.base import PinSet, as_sets
from pintune._pins.storage import load_pins
from pintune._report.figures import holding, places, promises
from pintune._report.regions import proved
from pintune._runtimes.base import Runtime
from pintune._runtimes.names import NAMED, reader_of
from pintune._runtimes.serving import runtimes
from pintune._store.history import has_pins, model_of, own_ledger, read_history
from pintune._store.model_note import exports_in
from pintune._store.pin_lines import pin_record
from pintune._tasks import NETWORK_KIND
from pintune._workflow.call import Call, Data, Folder, calling, history_at, named
from pintune._workflow.checking import Broken, Checked, stored_in
from pintune._workflow.fix_data import read_judging
from pintune._workflow.model import Model
from pintune._workflow.proofs import Proofs, records, require_no_regions
from pintune._workflow.results import VerifyResult, columns_of, row_of
from pintune._workflow.saved_pins import held_to_saved
from pintune._workflow.server_answers import broken_in, broken_on
from pintune._workflow.serving import (
    NO_RUNTIME,
    require_current,
    require_no_files,
    runtime_names,
    served,
)

_FOUND = ("prediction", "probability", "margin", "runtime")
_SERVE = "If it is this model in another runtime, fix makes the pins hold there with `serve=`."
_SERVER = (
    "Check that the server has this model, with its chat template and no penalty on repeats. "
    "Its kernels alone may turn a few close calls."
)


def verify(
    model: Folder | None = None,
    pins: Data = None,
    *,
    confidence: float | None = None,
    predictions: Data = None,
    server: str | None = None,
    server_model: str | None = None,
    history: Folder | None = None,
    serve: str | Sequence[str] | None = None,
    device: Any = "cpu",
    **options: Any,
) -> VerifyResult:
    """Run a saved model on pins, and list those that don't hold.

    A broken pin is no error: the result is then false, and its ``broken`` lists the pins.

    Args:
        model: A folder, a name on the Hugging Face Hub, or an ONNX or GGUF file.
        pins: By default, the model's own. Or another folder that pintune wrote. Or inputs with
            their answers, as ``fix`` takes them, VNN-LIB files among them. Or sets of pins, or a
            file from ``save_pins``.
        confidence: The least probability of those answers. A folder's pins have their own.
        predictions: In place of a model, a server's answers to the inputs that ``pins`` lists.
        server: The address of a running server with OpenAI's API, to ask in place of the model.
            A key is read from the variable ``OPENAI_API_KEY``.
        server_model: The model's name there, if the server lists more than one.
        history: Where the pins are, if not beside the folder.
        serve: Runtimes to check too. A folder remembers its own, and ``"none"`` leaves them out.
        device: Where the model runs.
        **options: The options for reading data, such as ``text_column``.

    Raises:
        ValueError: The input is malformed, the model has no pins, or a server fails.
    """
    with calling(device, options) as call:
        tensors = any(
            isinstance(own, PinSet) for own in (pins if isinstance(pins, list | tuple) else [pins])
        )
        given = [] if tensors else call.sources(pins, "pins")
        files = [source for source in given if _is_file(source)]
        if len(given) > max(1, len(files)):
            raise ValueError("`pins=` takes one folder of pins, or any number of labelled files")
        require_probability("confidence", confidence)
        if confidence is not None and not files:
            raise ValueError("`confidence=` is for labelled rows as `pins=`; a folder has its own")
        folder = None if files or not given else str(given[0])
        check = _Check(call, folder, files, confidence, history_at(history), texts(serve))
        name = None if model is None else named(model)
        require_no_files(serve)
        if server is not None:
            if predictions is not None or tensors:
                raise ValueError("`server=` takes a folder or labelled files as `pins=`, no more")
            return check.running(name, Remote(server, server_model))
        if server_model is not None:
            raise ValueError("`server_model=` needs `server=`")
        if predictions is not None:
            return check.answers(name, call.source(predictions, "predictions"))
        if name is None:
            raise ValueError("name a model to verify, or a server's answers as `predictions=`")
        if tensors:
            return check.tensors(name, as_sets(pins, "pins"), "pins")
        if saved := next(
            (own for own in map(str, files) if own.lower().endswith(".safetensors")), None
        ):
            if files[1:] or confidence:
                raise ValueError(
                    "a file from save_pins takes no other `pins=`, and has its own confidence"
                )
            return check.tensors(name, load_pins(saved), Path(saved).name)
        if reader_of(name) and not Path(name).is_dir():
            return check.exported(Path(name))
        return check.checkpoint(model_of(name))


@dataclass(frozen=True)
class _Check:
    """The pins are those of ``folder``, or the rows of ``files``, or else the model's own."""

    call: Call
    folder: str | None
    files: Sequence[Source]
    confidence: float | None
    history: str | None
    serve: Sequence[str]

    def checkpoint(self, name: str) -> VerifyResult:
        require_current(name, self._watched)
        if not (self.files or self.folder or self.history or has_pins(name)):
            raise ValueError(f"{name} is not a folder with pins; name one, or a file, with `pins=`")
        if self.files:
            model = self._held_to_files(name)
        else:
            model = Model.open(name, self.call, read_history(self.folder or name, self.history))
        own = own_ledger(name, None, needed=False) if self.folder else model.ledger
        require_current(name, self._watched, model.task)
        names = served(self.serve, stored := own.serve if own else ())
        where = [stored_in(Path(name), n, [*stored, *exports_in(Path(name))]) for n in names]
        checked = Checked(model.task, model.ledger.pins, [None, *where])
        broken, source = checked.broken(), "the rows" if self.files else "the folder with the pins"
        note(*checked.cautions)
        failing = ",".join(n for n in names if any(own.runtime == n for own in broken))
        advice = f"To mend them, pass {source} to fix as `learn=`" + (
            failing and f", with `serve={failing!r}`"
        )
        return self._result(
            model,
            broken,
            [Runtime.name, *names],
            checked.calls,
            f"{advice}.",
            proofs=checked.proofs,
        )

    def tensors(self, name: str, sets: Sequence[PinSet], source: str) -> VerifyResult:
        model = Model.open(name := model_of(name), self.call, history=self.history)
        require_current(name, self._watched, model.task)
        names = served(self.serve, model.ledger.serve)
        where = [stored_in(Path(name), own, model.ledger.serve) for own in names]
        broken, found = held_to_saved(model, sets, source, [None, *where])
        note(*found.cautions)
        advice = "To mend them, pass them to pintune.tune as fixes."
        return self._result(model, broken, [Runtime.name, *names], found.calls, advice)

    def exported(self, path: Path) -> VerifyResult:
        """A folder says how inputs are encoded, and what the outputs mean."""
        if not path.is_file():
            raise ValueError(f"{path}: no such file")
        homes = path.absolute().parents[:2]
        fitting = (
            h for h in homes if has_pins(h) or (self.files and (h / "config.json").is_file())
        )
        folder = self.folder or next(map(str, fitting), None)
        # Or it is a network of its own, with no model that it was exported from.
        kind = read_history(self.folder, self.history).kind if self.folder else None
        if path.suffix.lower() == ".onnx" and (kind == NETWORK_KIND or (self.files and not folder)):
            return self.checkpoint(str(path))
        (runtime,) = runtimes(path, files=True)
        if folder is None or self.serve:
            raise ValueError(f"{path} takes a folder as `pins=`, and no `serve=`")
        if (beside := _labels(homes)) and (own := _labels([Path(folder)])) and beside != own:
            raise ValueError(
                f"the config.json beside {path} has other labels than {folder}, whose tokenizer "
                "and labels would be used. Run it yourself, and verify its `predictions=`"
            )
        model = self._held_to_files(folder) if self.files else self._owner(folder)
        if asked := isinstance(runtime.model, Server):  # Then the folder's own model needn't run.
            broken = broken_on(model, runtime.model)
        else:
            broken = Checked(model.task, model.ledger.pins, [runtime]).broken()
        return self._result(model, broken, [str(path)], [runtime.call], confident=not asked)

    def running(self, name: str | None, server: Server) -> VerifyResult:
        """A folder says how the model writes its tool calls, and where its answers end."""
        if self.serve or (name is None) == (self.folder is None):
            raise ValueError(
                "`server=` takes a folder as `pins=`, or a model and its rows, and no `serve=`"
            )
        folder = str(self.folder or name)
        model = self._held_to_files(folder) if self.files else self._owner(folder)
        return self._result(
            model, broken_on(model, server), [server.name], [AT_ZERO], _SERVER, confident=False
        )

    def answers(self, name: str | None, predictions: Source) -> VerifyResult:
        if self.serve or self.files or (name is None) == (self.folder is None):
            raise ValueError("`predictions=` takes a folder as `pins=`, and no model or `serve=`")
        model, calls = self._owner(str(self.folder or name)), ["the call that gave those answers"]
        return self._result(model, broken_in(model, predictions), [str(predictions)], calls)

    @property
    def _watched(self) -> list[str]:
        """The runtimes whose files must be up to date: all, unless the caller drops them."""
        return [] if NO_RUNTIME in runtime_names(self.serve) else [*NAMED]

    def _owner(self, folder: str) -> Model:
        return Model.open(model_of(folder), self.call, read_history(folder, self.history))

    def _held_to_files(self, name: str) -> Model:
        """The model, with their rows in place of its own pins."""
        model = Model.open(model_of(name), self.call, data=self.files[0], history=self.history)
        if self.confidence and not model.task.probabilistic:
            raise ValueError(f"`confidence=` is for models that choose labels, and {name} does not")
        pins = model.task.prepared(read_judging(model, self.files, main=True), "judge")
        if self.confidence:
            require_no_regions(model.task, pins, "`confidence=` is for single inputs")
        known = {pin.key: pin.partition for pin in model.ledger.pins if pin.partition}
        pins = [replace(pin, confidence=self.confidence or 0.0) for pin in pins]
        pins = [replace(pin, partition=known.get(pin.key, "")) for pin in pins] if known else pins
        model.ledger = replace(model.ledger, pins=pins)
        return model

    def _result(
        self,
        model: Model,
        broken: Sequence[Broken],
        where: Sequence[str],
        calls: Sequence[str],
        advice: str = _SERVE,
        *,
        confident: bool = True,
        proofs: Proofs = (),
    ) -> VerifyResult:
        pins = model.ledger.pins
        lines, sizes = (
            [f"{holding(len(pins))}{promises(pins) * confident}."],
            proved([own for _, own in proofs]),
        )
        lines += [*sizes, *places(where, calls)]
        unknown = sum(own.proof.status == "unknown" for own in broken if own.proof)
        if broken:
            total = f"{len(broken) - unknown:,} of {counted(len(pins), 'pin')} broken"
            total += (
                f", and {unknown:,} unknown. A higher `max_boxes=` may tell." if unknown else "."
            )
            lines = [*(own.words(model.task) for own in broken), total, *sizes, advice]
        return VerifyResult(
            ok=not broken,
            status="verified" if not broken else "unknown" if unknown == len(broken) else "broken",
            pins=len(pins),
            broken=[pin_record(own.pin) | _found(own) for own in broken],
            runtimes=where,
            calls=calls,
            regions=records(model.task, proofs),
            notes=self.call.notes,
            _lines=lines,
            _listed=len(broken),
            _columns=columns_of((pin.sample for pin in pins), "wanted", *_FOUND),
            _rows=[
                row_of(own.pin.sample, wanted=str(own.pin.answer), **_found(own)) for own in broken
            ],
        )


def _found(broken: Broken) -> dict[str, Any]:
    said, margin = broken.said, broken.margin if math.isfinite(broken.margin) else None
    return dict(zip(_FOUND, (said.text, said.probability, margin, broken.runtime), strict=True))


def _is_file(source: Source) -> bool:
    """Or a folder of images, or rows in memory. A model's folder that lacks pins is none."""
    if not isinstance(source, str):
        return True
    marks = ("config.json", "adapter_config.json", "modules.json", "table_model.json")
    if Path(source).is_dir():
        return not (has_pins(source) or any(Path(source, mark).is_file() for mark in marks))
    return Path(source).is_file() or bool(Path(source).suffix)


def _labels(folders: Sequence[Path]) -> Any:
    for path in (folder / "config.json" for folder in folders):
        if path.is_file():
            with explained(f"cannot read {path}"):
                return json.loads(path.read_bytes()).get("id2label")
    return None
