"""A model as it is served, for the commands that only run it."""

from collections.abc import Sequence
from pathlib import Path

from pintune._cli.console import note
from pintune._cli.formats.pins import Pin, Sample
from pintune._cli.operations.checking import Checked, stored_in
from pintune._cli.operations.model import Model
from pintune._cli.operations.running import predictions
from pintune._cli.tasks.base import Task

EXAMPLES = 4  # Samples that show an exporter how the model is called.


def as_served(model: Model, name: str | None, samples: Sequence[Sample]) -> Task:
    """Its task in the runtime ``name``: on the folder's own file, or else converted now."""
    if name is None or not samples:
        return model.task
    model.require_runtimes([name])
    runtime = stored_in(Path(model.name), name, model.ledger.serve)
    if runtime.file:  # One that is on a file already has none to write.
        note(f"{model.name} has no verified {runtime.file}; exporting it for this run")
    given = zip(samples, predictions(model.task, samples[:EXAMPLES]), strict=False)
    Checked(model.task, [Pin(own, said.answer, recorded=True) for own, said in given], [runtime])
    return model.task.through(runtime.model)
