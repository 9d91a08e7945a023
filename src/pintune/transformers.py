"""``protect`` for the transformers ``Trainer``."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any

try:
    from transformers import TrainerCallback
except ModuleNotFoundError as error:
    message = "pintune.transformers needs transformers: install pintune's extra [transformers]"
    raise ModuleNotFoundError(message, name=error.name) from error

from pintune._files import FilePath
from pintune._model.budget import DEFAULT_BYTES
from pintune._model.calling import Forward
from pintune._pins.base import Pins, as_sets
from pintune._protect.guarded import GuardConfig
from pintune._protect.protection import Guard
from pintune._protect.team import unwrapped
from pintune._tune.link import excused
from pintune._tune.options import Options
from pintune._tune.result import Result

__all__ = ["PinCallback"]

_STATE_FILE = "pintune-guard.safetensors"


class PinCallback(TrainerCallback):
    """Keeps pins through ``trainer.train()``, as ``protect`` does through a loop of your own:

        with PinCallback(keep) as pins:
            Trainer(model, args, train_dataset=data, callbacks=[pins]).train()
        print(pins.result.summary())

    The ``Trainer`` tells its callbacks of no exception, so it is the ``with`` that rolls the model
    back after one, or after Ctrl-C. The arguments are those of ``protect``, but ``resume`` is a
    checkpoint's folder, and is needed only if that lies outside ``output_dir``.
    """

    def __init__(
        self,
        keep: Pins,
        *,
        params: str | Iterable[str] | None = None,
        forward: Forward | None = None,
        holdout: Pins = None,
        rehearse: int | None = None,
        resume: FilePath | None = None,
        memory: int = DEFAULT_BYTES,
    ) -> None:
        self._keep = as_sets(keep, "keep")
        self._options = Options(params, forward, holdout, memory=memory)
        self._config = GuardConfig(rehearse, resume)
        self._guard: Guard | None = None

    @property
    def result(self) -> Result | None:
        """How the last run ended."""
        return None if self._guard is None else self._guard.result

    def __enter__(self) -> "PinCallback":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._end(error or RuntimeError("training did not finish"))

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model, distributed = unwrapped(kwargs["model"]), args.world_size > 1
        if args.deepspeed or args.fsdp or _sharded(model):
            raise ValueError(
                "PinCallback needs the whole model in each process: no DeepSpeed or FSDP"
            )
        still_open = self._guard and self._guard.result is None and self._guard._model is model
        if still_open and not state.global_step:
            return  # A run that was cut short goes on, with the pins that it began with.
        with excused(distributed):
            resume = self._state_file(args, state) if state.global_step else None
        progress = False if args.disable_tqdm else None
        options = replace(self._options, progress=progress, distributed=distributed)
        guard = Guard(model, self._keep, options, replace(self._config, resume=resume))
        guard._begin()
        self._guard = guard

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        try:
            self._running._before_step(kwargs["optimizer"])
        except BaseException as error:
            self._end(error)
            raise

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        try:
            self._running.step()
        except BaseException as error:
            self._end(error)
            raise

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._running.save(_checkpoint(args, state) / _STATE_FILE)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._running.__exit__(None, None, None)

    @property
    def _running(self) -> Guard:
        if self._guard is None:
            raise ValueError("add PinCallback to the Trainer before training begins")
        return self._guard

    def _state_file(self, args: Any, state: Any) -> Path:
        path = Path(self._config.resume or _checkpoint(args, state)) / _STATE_FILE
        if not path.is_file():
            raise ValueError(
                f"{path} is missing. If the checkpoint lies elsewhere, name its folder in "
                "PinCallback(resume=...); it must have been written with this callback"
            )
        return path

    def _end(self, error: BaseException) -> None:
        """Roll back a run that is still open."""
        if self._guard is not None:
            self._guard._end(error)


def _sharded(model: Any) -> bool:
    """accelerate's own settings can shard a model, and the Trainer's arguments don't show that."""
    return any(type(p).__name__ == "DTensor" for p in model.parameters()) or any(
        os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true"
        for name in ("FSDP", "DEEPSPEED")
    )


def _checkpoint(args: Any, state: Any) -> Path:
    return Path(args.output_dir) / f"checkpoint-{state.global_step}"
