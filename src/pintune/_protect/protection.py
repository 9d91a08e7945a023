"""``protect``: train as usual, and lose no pin."""

from collections.abc import Iterable
from dataclasses import replace
from types import TracebackType
from typing import NoReturn

from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from pintune._files import FilePath
from pintune._model.budget import DEFAULT_BYTES
from pintune._model.calling import Forward
from pintune._pins.base import Pins, as_sets
from pintune._protect.guarded import GuardConfig, GuardedTraining
from pintune._protect.monitor import Diverged
from pintune._protect.optimizer_hook import listen
from pintune._protect.team import (
    Team,
    hook_again,
    inner_patterns,
    require_all_ranks,
    unchanged,
    unwrapped,
)
from pintune._tune.link import Link, LinkLost, excused
from pintune._tune.methods.choice import default_method
from pintune._tune.options import Options
from pintune._tune.problem import Problem
from pintune._tune.result import Result, TuningError


def protect(
    model: nn.Module,
    keep: Pins,
    *,
    params: str | Iterable[str] | None = None,
    forward: Forward | None = None,
    holdout: Pins = None,
    rehearse: int | None = None,
    resume: FilePath | None = None,
    check: bool = True,
    progress: bool | None = None,
    memory: int = DEFAULT_BYTES,
    distributed: bool = False,
) -> "Guard":
    """Guard ``keep`` while your own loop trains ``model``:

        with pt.protect(model, keep) as guard:
            for x, y in batches:
                optimizer.zero_grad()
                loss(model(x), y).backward()
                optimizer.step()
                guard.step()

    The block ends with every pin that held at its start checked on the real model, or with the
    model bit for bit as it was. Nothing is promised about other inputs.

    Args:
        keep: A set of pins, or a list of sets. Those that don't hold now are left out and reported.
        params: Glob patterns for the parameters that the guard may change. By default, those that
            training changes.
        forward: ``forward(model, batch)`` gives the outputs, for models called in another way.
        holdout: Pins that the guard never sees, scored before and after.
        rehearse: Pins to rehearse per step; 0 for none. The default suits the cost of the model.
        resume: A file from ``guard.save``, to go on with that run. Load its weights first.
        check: If false, divergence or a failed repair ends the block and doesn't raise.
        progress: Show a bar for the first and last checks. By default, only on a terminal.
        memory: Bytes of working memory for running and mending the pins.
        distributed: Every rank of ``torch.distributed`` trains this model, on averaged gradients.
            All end with the same weights. A model in ``DistributedDataParallel`` implies it.

    Raises:
        TuningError: Training diverged, or broke pins beyond repair.
        ValueError: The input is malformed.
    """
    inner = unwrapped(model)
    distributed = distributed or inner is not model
    with excused(distributed):
        require_all_ranks(model)
        params = inner_patterns(model, params)
        options = Options(
            params, forward, holdout, progress=progress, memory=memory, distributed=distributed
        )
        guard = Guard(inner, keep, options, GuardConfig(rehearse, resume), check=check)
    guard._wrapper = model
    return guard


class Guard:
    """One protected run of training, made by ``protect``.

    ``result`` is ``None`` until the block ends, and then says how it did. After any failure,
    ``result.candidate`` is the state dict that training had reached.
    """

    def __init__(
        self,
        model: nn.Module,
        keep: Pins,
        options: Options,
        config: GuardConfig,
        *,
        check: bool = True,
    ) -> None:
        self.result: Result | None = None
        self._model, self._options, self._config, self._check = model, options, config, check
        self._wrapper = model  # What the user trains.
        self._keep = as_sets(keep, "keep")
        self._training: GuardedTraining | None = None
        self._hook: RemovableHandle | None = None
        self._failure: TuningError | None = None
        self._own_link: Link | None = None

    def __enter__(self) -> "Guard":
        self._begin()
        self._hook = listen(self._before_step)
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        try:
            self._end(error)
        finally:
            if self._hook is not None:
                self._hook.remove()
        if self._failure is not None and error is None and self._check:
            raise self._failure
        return error is not None and error is self._failure and not self._check

    def step(self) -> None:
        """Call after each step of the optimizer. It brings back the pins that the step broke."""
        training = self._running("step")
        try:
            with training.unheard():
                training.corrector.after_step()
        except (Diverged, LinkLost) as cause:
            self._stopped(training, cause)

    def save(self, path: FilePath) -> None:
        """Write what ``protect(..., resume=path)`` needs. Save the model and optimizer with it.

        Among several processes, only the first writes.
        """
        self._running("save").save(path)

    def _begin(self) -> None:
        if self._training is not None or self.result is not None:
            raise ValueError("a guard serves one block; call protect() again for the next")
        try:
            self._training = self._assemble()
        except BaseException as error:
            self._part()
            if isinstance(error, LinkLost):
                failure = unchanged(error)
                self.result = failure.result
                raise failure from None
            if isinstance(error, TuningError):
                self.result = error.result
            raise

    def _assemble(self) -> GuardedTraining:
        """The link comes first, so that a process that fails a check can break it."""
        options, link = self._options, self._options.distributed or None
        if link is not None and not isinstance(link, Link):
            link = self._own_link = Link()
        team = Team(link)
        shown = options.progress if team.leads else False
        options = replace(options, distributed=link or False, progress=shown)
        choose = default_method(self._model, None, self._keep).parameters
        problem = Problem(self._model, None, self._keep, options, choose, trains=True)
        return GuardedTraining(problem, team, self._config)

    def _part(self) -> None:
        if self._own_link is not None:
            self._own_link.close()

    def _running(self, method: str) -> GuardedTraining:
        if self._failure is not None:
            raise self._failure
        if self._training is None:
            raise ValueError(f"call guard.{method}() inside `with protect(model, keep) as guard:`")
        return self._training

    def _before_step(self, optimizer: Optimizer) -> None:
        if (training := self._training) is not None:
            try:
                with training.unheard():
                    training.corrector.before_step(optimizer)
            except (Diverged, LinkLost) as cause:
                self._stopped(training, cause)

    def _stopped(self, training: GuardedTraining, cause: Diverged | LinkLost) -> NoReturn:
        """The model stays with the loop until the block ends, in case the loop catches this."""
        self._part()
        self.result = training.stopped(cause)
        self._failure = TuningError(self.result.message, self.result)
        raise self._failure from None

    def _end(self, error: BaseException | None) -> None:
        training = self._training
        if training is None:
            return
        try:
            training.stop_listening()
            if self.result is None:
                self.result = training.close() if error is None else training.interrupted(error)
                if error is None and not self.result.ok:
                    self._failure = TuningError(self.result.message, self.result)
        except BaseException as late:
            self.result = training.interrupted(late)
            raise
        finally:
            self._training = None
            if self.result is None or not self.result.ok:
                training.problem.roll_back()
            hook_again(self._wrapper)
            self._part()
