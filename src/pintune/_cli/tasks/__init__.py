"""The kinds of model that the command line works on: one file each, behind ``base.Task``."""

import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pintune._cli.tasks.base import Task

# By the kind that a ledger stores. The first task that takes a checkpoint gets it, and "text" takes
# nearly any, so it stays last. They are named and not imported, since they need torch.
TASKS = {
    "table": "pintune._cli.tasks.table:TableTask",
    "ranking": "pintune._cli.tasks.ranking:RankingTask",
    "speech": "pintune._cli.tasks.speech:SpeechTask",
    "seq2seq": "pintune._cli.tasks.seq2seq:Seq2SeqTask",
    "prompt": "pintune._cli.tasks.language:LanguageTask",
    "token": "pintune._cli.tasks.tokens:TokenTask",
    "question": "pintune._cli.tasks.questions:QuestionTask",
    "image": "pintune._cli.tasks.image:ImageTask",
    "text": "pintune._cli.tasks.text:TextTask",
}


def task_type(kind: str) -> "type[Task]":
    return pkgutil.resolve_name(TASKS[kind])
