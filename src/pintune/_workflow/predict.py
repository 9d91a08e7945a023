"""``predict``: a model's answers, beside the rows that they are for."""

from typing import Any

from pintune._formats.cells import counted
from pintune._formats.export import with_predictions
from pintune._tasks.batches import predictions
from pintune._workflow import running
from pintune._workflow.call import Data, Folder, calling, history_at, named
from pintune._workflow.model import Model
from pintune._workflow.results import PredictResult
from pintune._workflow.serving import as_served, one_runtime


def predict(
    model: Folder,
    data: Data,
    *,
    scores: bool = False,
    history: Folder | None = None,
    serve: str | None = None,
    device: Any = "cpu",
    **options: Any,
) -> PredictResult:
    """Run a saved model on some rows.

    Args:
        model: A folder, or a name on the Hugging Face Hub.
        data: The inputs, or a folder of images.
        scores: Add the probability of each answer. For tags it is that of the least sure word,
            and for a ranking it is the lead of the positive.
        history: Where the model's pins are, if not beside it.
        serve: The runtime in which the model answers. The default is PyTorch.
        device: Where the model runs.
        **options: The options for reading data, such as ``text_column``.
    """
    runtime = one_runtime(serve)
    with calling(device, options) as call:
        source = call.source(data, "data")
        opened = Model.open(named(model), call, data=source, history=history_at(history))
        table = opened.table(source, answers=False)
        task = as_served(opened, runtime, samples := opened.task.samples(table))
        said = predictions(task, samples)
        scored = running.scores(task, samples, said) if scores else None
        answers = [float(own.text) if own.answer.numeric else own.text for own in said]
        columns, *rows = whole = with_predictions(table, answers, scored)
        return PredictResult(
            status="predicted",
            predictions=answers,
            scores=scored,
            notes=call.notes,
            _lines=[f"{opened.name} answered {counted(len(said), 'row')}."],
            _rows=[dict(zip(map(str, columns), row, strict=True)) for row in rows],
            _table=whole,
            _given=data,
        )
