"""Pins on an ONNX network. They are run in ONNX Runtime, on the file that would be written."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pintune._model.calling import Caller
from pintune._model.evaluator import Evaluator
from pintune._pins.base import PinSet
from pintune._pins.labels import Labels
from pintune._pins.outputs import Outputs
from pintune._regions.regions import Regions
from pintune._runtimes.base import Runtime

CALL = "ONNX Runtime on the CPU, with each input alone"


class _InFile(Runtime):
    batches = False

    def slack(
        self, evaluator: Evaluator, rows: Tensor, most: int | None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        for at in torch.arange(len(rows)).split(4096):
            outputs = _served(evaluator.call, evaluator.inputs.take(rows[at])[0])
            yield at, evaluator.score(outputs, rows[at])[1]

    def calls(self, evaluator: Evaluator) -> list[str]:
        return [CALL]


def _served(call: Caller, x: Tensor) -> Tensor:
    network: Any = call.model
    return network.served(x)


class FileLabels(Labels):
    def _runtime(self, call: Caller) -> Runtime:
        return _InFile()


class FileOutputs(Outputs):
    def _runtime(self, call: Caller) -> Runtime:
        return _InFile()


class FileRegions(Regions):
    def _served(self, call: Caller, x: Tensor) -> Tensor:
        return _served(call, x)


def in_file(pins: PinSet) -> PinSet:
    kind = FileLabels if isinstance(pins, Labels) else FileOutputs
    return kind(pins._inputs, pins.y, recorded=pins.recorded, **pins.settings())
