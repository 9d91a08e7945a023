"""For whole answers in a chat, which have no subject and many tokens."""

from dataclasses import dataclass, replace
from typing import Any

from pintune._jacobian.metric import Metric
from pintune._language import forcing
from pintune._language.corpus import first
from pintune._language.editors.reference import TextReference
from pintune._tune.methods.base import Attempt, Method, Reference
from pintune._tune.problem import Problem


@dataclass(frozen=True, kw_only=True)
class ReplyEdit(Method):
    """Each token needs a backward pass. From the last block that costs little, so it is tuned."""

    tokens: int
    """Of ordinary text, to spare."""
    tokenizer: Any = None

    def ordinary(self, problem: Problem) -> Reference:
        return TextReference(problem, self.reference, self.tokenizer, self.tokens)

    def whitened(self, attempt: Attempt) -> Metric:
        """From the pins' answers and ordinary text."""
        ordinary, runner = None, attempt.problem.bound.evaluators.runner
        if text := [ids for ids in first(attempt.reference.spared, self.tokens) if len(ids) > 1]:
            firsts, rests = [ids[:1] for ids in text], [ids[1:] for ids in text]
            inputs = forcing.continuations(firsts, rests, [[]] * len(text))
            ordinary = runner.evaluator(inputs, forcing.TeacherForcing())
        return super().whitened(replace(attempt, reference=ordinary))
