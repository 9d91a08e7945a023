"""ONNX Runtime on the CPU, with torch's exporter and dynamic quantisation to int8."""

import copy
import logging
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pintune._files import FilePath
from pintune._model.calling import Caller
from pintune._model.evaluator import Evaluator
from pintune._model.kernels import own_products
from pintune._model.precision import widened
from pintune._model.prefix import outputs_of
from pintune._runtimes.names import NAMED
from pintune._runtimes.served import Served


class OnnxModel(nn.Module):
    """An ONNX file, called as its PyTorch model is. Each sample is run alone."""

    main_input_name = "input_ids"  # So a text is run without its padding, as in transformers.

    def __init__(self, path: Path, names: Sequence[str], home: object = None) -> None:
        """``names`` are the outputs to read. A file that has others is read from its first."""
        import onnxruntime

        super().__init__()
        self._path, self._home = path, home  # A temporary folder lasts as long as this does.
        self._session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        self._names = [given.name for given in self._session.get_inputs()]
        outputs = [given.name for given in self._session.get_outputs()]
        self._wanted = list(names) if set(names) <= set(outputs) else outputs[: len(names)]

    def forward(self, *args: Tensor, **named: Tensor) -> Tensor:
        parts = self.outputs(self._wanted, *args, **named)
        return torch.stack(parts, -1) if parts[1:] else parts[0]

    def outputs(self, wanted: Sequence[str], /, *args: Tensor, **named: Tensor) -> list[Tensor]:
        named |= dict(zip(self._names, args, strict=False))
        if lacking := [name for name in self._names if name not in named]:
            raise ValueError(f"it takes {', '.join(lacking)}, which these inputs lack")
        arrays = {name: _widened(named[name]).numpy() for name in self._names}
        rows = zip(*(array[:, None] for array in arrays.values()), strict=True)
        feeds = (dict(zip(arrays, row, strict=True)) for row in rows)
        found = zip(*(self._session.run(wanted, feed) for feed in feeds), strict=True)
        return [torch.cat([*map(torch.from_numpy, parts)]) for parts in found]

    def save(self, path: FilePath) -> None:
        """Write the very file that was checked."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self._path, path)


class OnnxFile(Served):
    """A file as it is. The PyTorch model only shows how to call it."""

    call = "ONNX Runtime on the CPU, with each input alone"

    def __init__(self, name: str, path: Path) -> None:
        super().__init__(name)
        self.path = path

    def convert(self, evaluator: Evaluator) -> OnnxModel:
        if not self.path.is_file():
            raise ValueError(f"{self.path}: no such file")
        with self.explaining(f"can't be loaded from {self.path}"):
            return OnnxModel(self.path, evaluator.readout._names)

    def caller(self, call: Caller) -> Caller:
        return Caller(self.model)


class Onnx(Served):
    """The graph is exported once, and gets new weights whenever they have changed."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._quantised = name == "onnx-int8"
        self.file = Path(NAMED[name].file)
        self._graph: Any = None  # Its further outputs are those of these:
        self._taps: tuple[nn.Module, ...] = ()
        self._tapped: OnnxModel | None = None

    def prepare(self, model: nn.Module) -> None:
        self.model = self._tapped = None

    def convert(self, evaluator: Evaluator) -> OnnxModel:
        self._tapped = None
        return self._written(evaluator, tapped=False)

    def on_file(self, name: str, path: Path) -> Served:
        return OnnxFile(name, path)

    def twin(self, evaluator: Evaluator) -> Evaluator | None:
        """The graph shows what its prefix gives, and that fills the twin's cache."""
        rows, cache = torch.arange(len(evaluator.inputs)), evaluator.cache
        if not (self._quantised and evaluator.taps and cache and cache.fits(rows)):
            return None
        if self._taps != evaluator.taps:
            self._graph = self._tapped = None
        model = self._tapped = self._tapped or self._written(evaluator, tapped=True)
        inputs, traits, names = evaluator.inputs, evaluator.traits, _tap_names(self._taps)
        twin = copy.copy(evaluator)
        twin.cache, twin.odds = cache.emptied(), evaluator.odds.clone()
        for row in rows.split(1):
            leaves = inputs.take(row, int(evaluator.lengths[row]) if traits.trim else None)
            with self.explaining("can't run the model"):
                found = model.outputs(
                    names, *(evaluator.call.placed(v, traits.cast) for v in leaves)
                )
            features = cache.prefix.features(found, evaluator.ends(row))
            twin.cache.put(row, features.to(cache.store))
        return twin

    def _written(self, evaluator: Evaluator, *, tapped: bool) -> OnnxModel:
        if evaluator.readout._causal:
            raise ValueError(f"{self.name} is not for language models; they have int8, int4, bf16")
        home = tempfile.TemporaryDirectory(prefix="pintune-")
        if self._graph is None:
            self._taps = evaluator.taps
        path, module = Path(home.name, "model.onnx"), _Positional(evaluator, self._taps)
        with _quietly(), own_products(), widened(module, whole=True), evaluator.call.fresh.kept():
            with self.explaining("can't export the model"):
                self._graph = self._graph or _exported(module, evaluator)
                outputs = len(module.names) + tapped * len(self._taps)
                proto = _with_weights(self._graph, module.state_dict(), outputs)
            with self.explaining("can't write the model"):
                (_write_int8 if self._quantised else _write)(proto, path)
        with self.explaining("can't load the exported model"):
            return OnnxModel(path, evaluator.readout._names, home)

    def caller(self, call: Caller) -> Caller:
        return Caller(self.model)


class _Positional(nn.Module):
    """The model as a function from its input tensors to its outputs."""

    def __init__(self, evaluator: Evaluator, taps: tuple[nn.Module, ...]) -> None:
        super().__init__()
        self.model, self.taps, self.training = evaluator.call.model, taps, False
        self._call, self._readout = evaluator.call, evaluator.readout
        # Two samples of different lengths if there are such, so that neither size is fixed.
        rows = torch.stack([evaluator.lengths.argmin(), evaluator.lengths.argmax()])
        self.inputs, self._shown = self._readout._export(self.model, evaluator.inputs.subset(rows))
        self.names = [*self._readout._names, *self._shown]

    def forward(self, *leaves: Tensor) -> list[Tensor]:
        run = partial(self._call.plainly, self._readout, self.inputs.assemble(leaves))
        outputs, *features = outputs_of([*self._shown.values(), *self.taps], run)
        features = [own if isinstance(own, Tensor) else own[0] for own in features]
        return [*(outputs.unbind(-1) if self._readout._names[1:] else [outputs]), *features]


def _tap_names(taps: Sequence[nn.Module]) -> list[str]:
    return [f"features_{i}" for i in range(len(taps))]


def _exported(module: _Positional, evaluator: Evaluator) -> Any:
    inputs, call = module.inputs, evaluator.call
    leaves = [call.placed(leaf, evaluator.traits.cast) for leaf in inputs.take(slice(None))]
    axes = [
        {0: "batch", 1: "tokens"} if inputs.is_sequence(v) else {0: "batch"} for v in inputs.leaves
    ]
    numbered = [f"input_{i}" for i in range(len(leaves))] if len(leaves) > 1 else ["input"]
    program = torch.onnx.export(
        module,
        tuple(leaves),
        input_names=list(inputs.keys or numbered),
        output_names=[*module.names, *_tap_names(module.taps)],
        dynamic_shapes=(tuple(axes),),
        optimize=False,  # It would fold the weights, and lose their names.
        verbose=False,
    )
    assert program is not None
    return program.model


def _with_weights(graph: Any, weights: Mapping[str, Tensor], outputs: int) -> Any:
    from onnxscript import ir, optimizer

    graph = graph.clone()
    while len(graph.graph.outputs) > outputs:
        graph.graph.outputs.pop()
    for name, value in graph.graph.initializers.items():
        if name in weights:
            value.const_value = ir.tensor(weights[name].cpu().numpy(), name=name)
    optimizer.optimize(graph)
    for node in graph.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
    return ir.to_proto(graph)


def _write(proto: Any, path: Path) -> None:
    path.write_bytes(proto.SerializeToString())


def _write_int8(proto: Any, path: Path) -> None:
    from onnxruntime.quantization import QuantType, quantize_dynamic

    del proto.graph.value_info[:]  # The quantiser transposes some weights, and not their shapes.
    quantize_dynamic(proto, path, weight_type=QuantType.QInt8)


def _widened(tensor: Tensor) -> Tensor:
    narrow = tensor.is_floating_point() and tensor.itemsize < 4
    return (tensor.float() if narrow else tensor).cpu()


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter and the quantiser log pages of advice that a user can't act on."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
