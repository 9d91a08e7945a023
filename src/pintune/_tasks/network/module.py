"""An ONNX file as a module whose parameters are the file's weights."""

import copy
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pintune._errors import explained
from pintune._files import digest
from pintune._formats.cells import quoted
from pintune._tasks.network.operators import OPERATORS

MOST_BYTES, MOST_INPUTS = 2**28, 2**20
_WEIGHTED = ("Gemm", "MatMul", "Conv")
AGREEMENT = 1e-3  # With ONNX Runtime, as a share of the largest output.


class OnnxNetwork(nn.Module):
    """From flat inputs to flat outputs, each times ``sign``. ``served`` runs the file itself."""

    def __init__(self, path: Path) -> None:
        import onnx

        super().__init__()
        if path.stat().st_size > MOST_BYTES:
            raise ValueError(f"it has more than {MOST_BYTES:,} bytes")
        self.sign, self._file = 1, onnx.load(path, "protobuf")
        graph, self._session, self._digest = self._file.graph, None, ""
        values = {own.name: _tensor(own) for own in graph.initializer}
        self._input, self._shape = _only_input(graph, values)
        self._nodes = [*_nodes(graph, values)]
        self._output, self._keys = graph.output[0].name, dict[str, str]()
        tuned = _weights(graph) & {own.name for own in graph.initializer}
        for name, value in values.items():
            key = re.sub(r"\W", "_", name)
            while hasattr(self, key) or not key:
                key += "_"
            self._keys[name] = key
            if name in tuned:
                self.register_parameter(key, nn.Parameter(value))
            else:
                self.register_buffer(key, value, persistent=False)
        self.size = math.prod(self._shape)
        self.outputs = self._require_agreement()

    def forward(self, x: Tensor) -> Tensor:
        values = {name: getattr(self, key) for name, key in self._keys.items()}
        values[self._input] = x.reshape(len(x), *(self._shape[1:] or self._shape))
        for title, function, inputs, output, attributes in self._nodes:
            with explained(title):
                values[output] = function(*(values[k] if k else None for k in inputs), **attributes)
        outputs = values[self._output].reshape(len(x), -1)
        return outputs if self.sign > 0 else -outputs

    def served(self, x: Tensor) -> Tensor:
        """By ONNX Runtime, with each row alone."""
        import onnxruntime

        if (weights := digest(dict(self.named_parameters()))) != self._digest:
            options = onnxruntime.SessionOptions()
            options.log_severity_level, options.intra_op_num_threads = 4, 1
            data, providers = self.serialised(), ["CPUExecutionProvider"]
            self._session = onnxruntime.InferenceSession(data, options, providers=providers)
            self._digest = weights
        session: Any = self._session
        rows = x.detach().cpu().float().reshape(len(x), *self._shape).numpy()
        found = [session.run([self._output], {self._input: row})[0] for row in rows]
        return self.sign * torch.stack([torch.from_numpy(own).flatten() for own in found])

    def serialised(self) -> bytes:
        """The file, with no change but to the weights that differ."""
        file = copy.deepcopy(self._file)
        for stored in file.graph.initializer:
            now = getattr(self, self._keys[stored.name])
            if isinstance(now, nn.Parameter) and not torch.equal(now.cpu(), _tensor(stored)):
                stored.ClearField("float_data")
                stored.raw_data = now.detach().cpu().numpy().astype("<f4").tobytes()
        return file.SerializeToString()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_session": None, "_digest": ""}  # A session can't be copied.

    def _require_agreement(self) -> int:
        """Returns the number of outputs."""
        x = torch.rand(3, self.size, generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            own, real = self(x), self.served(x)
        if own.shape != real.shape or not (own - real).abs().max() <= AGREEMENT * real.abs().max():
            raise ValueError("its layers don't keep the samples of a batch along their first axis")
        return own.shape[1]


def _tensor(stored: Any) -> Tensor:
    from onnx import numpy_helper

    return torch.tensor(numpy_helper.to_array(stored))


def _only_input(graph: Any, constants: Mapping[str, Tensor]) -> tuple[str, list[int]]:
    inputs = [own for own in graph.input if own.name not in constants]
    if len(inputs) != 1 or len(graph.output) != 1 or inputs[0].type.tensor_type.elem_type != 1:
        raise ValueError(
            "a network must have one input, of float32, and one output. For the export of another "
            "model, use that model's folder"
        )
    shape = [axis.dim_value for axis in inputs[0].type.tensor_type.shape.dim]
    shape[:1] = [shape[0] or 1] if shape[1:] else shape
    if not shape or (shape[1:] and shape[0] != 1) or not 0 < math.prod(shape) <= MOST_INPUTS:
        raise ValueError(
            f"its input must have a fixed shape with at most {MOST_INPUTS:,} numbers, after a "
            "batch axis that is free or 1"
        )
    return inputs[0].name, shape


def _nodes(graph: Any, constants: dict[str, Tensor]) -> Iterator[Any]:
    """The values of its ``Constant`` nodes join the ``constants``."""
    from onnx import helper

    for node in graph.node:
        title = f"its node {quoted(node.name or node.output[0])} ({quoted(node.op_type)[1:-1]})"
        attributes = {own.name: helper.get_attribute_value(own) for own in node.attribute}
        if node.op_type == "Constant":
            (value,) = attributes.values()
            constants[node.output[0]] = (_tensor if "value" in attributes else torch.tensor)(value)
        elif node.op_type in OPERATORS and node.domain in ("", "ai.onnx"):
            yield title, OPERATORS[node.op_type], [*node.input], node.output[0], attributes
        else:
            raise ValueError(f"{title} is not among the layers for regions: {', '.join(OPERATORS)}")


def _weights(graph: Any) -> set[str]:
    """Of linear layers and convolutions, with their biases. Scaling of the inputs stays."""
    weighted = [node for node in graph.node if node.op_type in _WEIGHTED]
    products = {node.output[0] for node in weighted}
    biased = [node for node in graph.node if node.op_type == "Add" and products & {*node.input}]
    return {name for node in weighted + biased for name in node.input}
