"""The runtime ``gguf``: llama.cpp, on a copy of the user's file that has the tuned weights."""

import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor, nn

from pintune._language import forcing, settings
from pintune._language.completions import Completions
from pintune._language.prompts import with_fixed_date
from pintune._language.servers.client import AT_ZERO
from pintune._language.servers.gguf_file import TEMPLATE, GgufFile, Match
from pintune._language.servers.llama_server import LlamaServer, program
from pintune._language.servers.verdict import questions, slack_on
from pintune._model.calling import Caller
from pintune._model.evaluator import Evaluator, Runner
from pintune._model.sharing import sharing
from pintune._model.widened import Widened
from pintune._runtimes.names import NAMED
from pintune._runtimes.served import Served

NO_FILE = "name a GGUF file of this model, as in `serve='base.gguf'`, or pass `serve='none'`"


class Gguf(Served):
    """The file at ``source`` as it is, until some weights are tuned or known to have changed."""

    batches, coarse = False, False  # The tuned weights are stored finely.
    # llama.cpp rounds activations to 8 bits, so a last bit can grow to this much of a logit.
    # Another count of threads is enough for that, or a prompt that it has partly in its cache.
    leeway = 0.6
    call = AT_ZERO

    def __init__(
        self, name: str, source: Path | None = None, changed: Collection[str] = ()
    ) -> None:
        super().__init__(name)
        self.file, self._source, self._changed = Path(NAMED["gguf"].file), source, {*changed}
        self._matches: dict[str, Match] | None = None
        self._hybrid: Runner | None = None
        program()

    def on_file(self, name: str, path: Path) -> Served:
        runtime = Gguf(name, path)
        server = self.model.on_copy if self.model else LlamaServer
        runtime.file, runtime.model = None, server(runtime._path)
        return runtime

    def starting_from(self, path: Path, changed: Collection[str]) -> Served:
        return Gguf(self.name, path, changed)

    def baseline(self) -> Served:
        return self.on_file(self.name, self._path)

    @property
    def _path(self) -> Path:
        if self._source is None or not self._source.is_file():
            lacking = f"{self._source}: no such file; " if self._source else ""
            raise ValueError(lacking + NO_FILE)
        return self._source

    @cached_property
    def _read(self) -> GgufFile:
        return GgufFile(self._path)

    def require_fit(self, model: nn.Module) -> None:
        if self._matches is None:
            if hasattr(model, "peft_config"):
                raise ValueError("a GGUF file has no place for this adapter; merge it first")
            self._matches = self._read.matches(model, self._changed)

    def prepare(self, model: nn.Module) -> None:
        self.model = self._hybrid = None

    def _replaced(self, model: nn.Module) -> dict[str, Tensor]:
        self._changed |= {name for name, own in model.named_parameters() if own.requires_grad}
        weights = {k: v.detach() for k, v in model.named_parameters() if k in self._changed}
        if weights:
            self.require_fit(model)
        for name in weights.keys() - (self._matches or {}).keys():
            raise ValueError(
                f"{self._path} has no plain copy of {name}; name others with `params=`"
            )
        return weights

    def convert(self, evaluator: Evaluator) -> LlamaServer:
        if not (weights := self._replaced(evaluator.call.model)):
            return LlamaServer(self._path)
        file, matches = self._read, self._matches or {}
        values = {matches[k].tensor.name: matches[k].layout.stored(v) for k, v in weights.items()}
        home = tempfile.TemporaryDirectory(prefix="pintune-")
        path = Path(home.name, NAMED["gguf"].file)
        file.write(path, file.stored | file.finer(values), self._dated(_pins(evaluator)))
        return LlamaServer(path, home)

    def _dated(self, pins: Completions) -> dict[str, str]:
        """A template that reads the clock gives way to the one whose date was frozen."""
        own, theirs = getattr(pins._tokenizer, "chat_template", None), self._read.field(TEMPLATE)
        if not theirs or with_fixed_date(theirs) == theirs:
            return {}
        settled = isinstance(own, str) and with_fixed_date(own) == own
        if not settled and any(prompt.chat for prompt in pins._prompts.values()):
            raise ValueError(f"the chat template in {self._path} writes the date into each prompt")
        return {TEMPLATE: own} if settled and own else {}

    def slack(
        self, evaluator: Evaluator, rows: Tensor, most: int | None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        pins, ends = _pins(evaluator), settings.end_tokens(evaluator.call.model)
        self.model = self.model or self.convert(evaluator)
        for at, slack in enumerate(slack_on(self.model, pins, rows, ends)):
            yield torch.tensor([at]), torch.tensor([slack], dtype=torch.float64)

    def twin(self, evaluator: Evaluator) -> Evaluator:
        """With the file's values for the frozen weights, and llama.cpp's tokens for the prompts."""
        model, pins = evaluator.call.model, _pins(evaluator)
        prompts, completions = zip(*questions(pins, torch.arange(len(pins))), strict=True)
        tokens = (self.model or self.convert(evaluator)).tokens(prompts)
        if self._hybrid is None:
            tuned, matches = self._replaced(model), self._matches or {}
            others = {
                name: _fitted(matches[name].values(), weight)
                for name, weight in model.named_parameters()
                if name in matches and name not in tuned
            }
            layers = (model.get_submodule(name.rpartition(".")[0]) for name in tuned)
            leaves = [layer for layer in layers if not [*layer.children()]]
            self._hybrid = Runner(Caller(sharing(model, others, leaves)), evaluator.budget)
        inputs = forcing.continuations(tokens, completions, [[]] * len(tokens))
        twin = Evaluator(self._hybrid, inputs, pins, evaluator.traits)
        self._hybrid.add_cache(twin)
        return twin

    @contextmanager
    def jittering(self) -> Iterator[None]:
        """Before a product with quantised weights, llama.cpp rounds the inputs to 8 bits."""
        with ExitStack() as stack:
            for name, match in (self._matches or {}).items() if self._hybrid else ():
                assert self._hybrid is not None
                layer = self._hybrid.call.model.get_submodule(name.rpartition(".")[0])
                block, _ = gguf.GGML_QUANT_SIZES[match.tensor.tensor_type]
                if block > 1 and isinstance(layer, nn.Linear) and name not in self._changed:
                    stack.enter_context(layer.register_forward_pre_hook(partial(_rounded, block)))
            yield

    def remember(self, old: Path, new: Path, memo: Path) -> None:
        """The old file without the tensors that the new one shares, if that is most of them."""
        before, after = GgufFile(old), GgufFile(new).stored
        lost = {
            name: (data, kind)
            for name, (data, kind) in before.stored.items()
            if name not in after
            or after[name][1] != kind
            or not np.array_equal(data, after[name][0])
        }
        few = [*after] == [*before.stored] and 2 * len(lost) <= len(after)
        before.write(memo, lost if few else before.stored)

    def take_back(self, memo: Path) -> None:
        before, home = GgufFile(memo), tempfile.TemporaryDirectory(prefix="pintune-")
        path, now = Path(home.name, NAMED["gguf"].file), self._read.stored
        whole = 2 * len(before.tensors) > len(now)
        before.write(path, before.stored if whole else now | before.stored)
        self.model = LlamaServer(path, home)


def _pins(evaluator: Evaluator) -> Completions:
    if not isinstance(evaluator.readout, Completions):
        raise ValueError("a GGUF file is for the Completions of a causal language model")
    return evaluator.readout


def _rounded(block: int, _: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
    x = args[0].unflatten(-1, (-1, block))
    step = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((x / step).round() * step).flatten(-2)


def _fitted(values: Tensor, weight: Tensor) -> Tensor:
    """With the model's own rows where the file has a shorter vocabulary."""
    values = torch.cat([values[: len(weight)].to(weight.device), weight[len(values) :]])
    return Widened(values.half()) if isinstance(weight, Widened) else values
