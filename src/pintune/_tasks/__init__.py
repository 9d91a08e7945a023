"""The kinds of model that the workflow knows: one file each, behind ``base.Task``."""

import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pintune._tasks.base import Task

# By the kind that a ledger stores. The first task that takes a checkpoint gets it. Those for models
# of transformers raise on any other folder, so they come after the rest, and "text" takes nearly
# any, so it stays last. They are named and not imported, since they need torch.
TASKS = {
    "table": "pintune._tasks.table.task:TableTask",
    "network": "pintune._tasks.network.task:NetworkTask",
    "ranking": "pintune._tasks.ranking:RankingTask",
    "speech": "pintune._tasks.generation.speech:SpeechTask",
    "seq2seq": "pintune._tasks.generation.seq2seq:Seq2SeqTask",
    "prompt": "pintune._tasks.generation.causal:LanguageTask",
    "token": "pintune._tasks.entities.task:TokenTask",
    "question": "pintune._tasks.questions.task:QuestionTask",
    "image": "pintune._tasks.image.task:ImageTask",
    "text": "pintune._tasks.text.task:TextTask",
}
NETWORK_KIND, NETWORK = "network", "model.onnx"  # The second is its file in a folder.


def task_type(kind: str) -> "type[Task]":
    return pkgutil.resolve_name(TASKS[kind])
