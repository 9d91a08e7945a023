"""``fix``: one round of learning under the pins."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from pintune._checks import require_between, texts
from pintune._model.budget import Budget
from pintune._model.parameters import choose
from pintune._model.reuse import reusing
from pintune._protect.training import TrainingConfig
from pintune._runtimes.names import NAMED, runtime_named
from pintune._store.history import own_ledger
from pintune._store.staging import staged
from pintune._tune.distillation import USUAL_SHARE
from pintune._tune.holdout import Limits
from pintune._tune.link import excused, leads
from pintune._tune.methods.base import Method
from pintune._tune.options import Options
from pintune._tune.result import TuningError
from pintune._workflow import adapting
from pintune._workflow.call import Data, Folder, calling, history_at, named
from pintune._workflow.distilling import distillation
from pintune._workflow.fix_data import FixData, read_data, read_reference
from pintune._workflow.fix_result import fix_result
from pintune._workflow.model import Model
from pintune._workflow.results import FixResult
from pintune._workflow.round import completed, run_round
from pintune._workflow.serving import given_files, require_current, served
from pintune._workflow.solving import Plan, solve

LEAST_GIB, MOST_GIB = 0.001, 100_000


def fix(
    model: Folder,
    learn: Data = None,
    keep: Data = None,
    holdout: Data = None,
    *,
    out: Folder,
    traffic: Data = None,
    max_changed: float | str | None = None,
    reviewed: Data = None,
    distil_from: Folder | None = None,
    distil_share: float = USUAL_SHARE,
    history: Folder | None = None,
    replace: bool = False,
    confidence: float | None = None,
    reach: float | None = None,
    no_vary: bool = False,
    new_label: str | Sequence[str] = (),
    params: str | Sequence[str] = (),
    headroom: float | None = None,
    tolerance: float | None = None,
    no_pins: bool = False,
    lora: bool = False,
    lora_rank: int | None = None,
    serve: Folder | Sequence[Folder] = (),
    max_flips: int | str | None = None,
    max_drop: float | None = None,
    max_perplexity_rise: float | None = None,
    reference: Folder | Sequence[str] | None = None,
    train: bool = False,
    epochs: int | None = None,
    learning_rate: float | None = None,
    end: bool = False,
    freeze_date: bool = False,
    widen: bool = False,
    query_only: bool = False,
    lossy_images: bool = False,
    memory: float = 2.0,
    device: Any = "cpu",
    distributed: bool = False,
    **options: Any,
) -> FixResult:
    """Teach a saved model the rows of ``learn``, while its pins keep their answers.

    The new model is saved, loaded again, and run on every pin. Only then do its folders appear.
    Pins from the model's earlier rounds are kept too. Nothing is promised about other inputs.

    Args:
        model: A folder, or a name on the Hugging Face Hub.
        learn: Inputs with the answers that they must get. Give a path, a DataFrame, a
            ``datasets.Dataset``, a list of dicts, or a list of those. A folder that pintune wrote
            stands for its pins.
        keep: Inputs to pin, in the same forms. A row that the model gets wrong now is skipped. A
            row without an answer is pinned to what the model answers today.
        holdout: Inputs with answers that the solver never sees. They are scored before and after.
        out: A new folder for the model. All that holds your data goes to ``OUT.pintune``.
        traffic: Inputs without answers, as in a log. A sample of them is run before and after, and
            the result bounds the share whose answers change. The changed rows go to
            ``OUT.pintune/review.csv``. For a classifier, some rows also guide the fix.
        max_changed: A budget on that bound, such as ``0.01`` or ``"1%"``. The call takes the
            furthest reach that meets it, up to any ``reach`` that you give, or writes nothing.
        reviewed: A ``review.csv`` with some answers filled in. Those rows become pins.
        distil_from: The classifier that a retrained one replaces. Before the pins are mended, the
            logits are moved towards that model's, on the pins and on some of the traffic.
        distil_share: How much of the way they move, from 0 to 1.
        history: Where the model's pins are, if not beside it. ``"none"`` does without them.
        replace: Let a fix overrule a stated pin on the same input.
        confidence: The least probability of each fix, such as 0.9. A pin that has it keeps it.
            The default is the folder's, and 0 promises none.
        reach: How far a fix carries to similar inputs, from 0 to 1. The default is 0.5 for models
            that choose labels. By default an edit of a language model follows its question. With a
            reach above 0 it follows its subject, and so spills into other questions.
        no_vary: Don't carry the fixes over to typos, shifts and other small variations of them.
        new_label: Classes to add to the model.
        params: Glob patterns for the parameters that may change. The default suits the model.
        headroom: The margin in logits that a fix aims for, in place of the default ``reach``.
        tolerance: For a model that predicts a number, how near the new pins must be.
        no_pins: Write the model alone, with no history, report or undo.
        lora: Write the fix as a PEFT adapter on the untouched model. Its pins hold unmerged and
            merged. Further rounds on such an adapter need not say so again.
        lora_rank: The highest rank that the adapter may have. The default is 64.
        serve: Runtimes in which the pins must hold too: ``"onnx"``, ``"onnx-int8"``, ``"int8"``,
            ``"int4"`` or ``"bf16"``. Or the path of the model's GGUF file, of which ``out`` gets a
            copy with the fix. A folder remembers its runtimes, and ``"none"`` drops them.
        max_flips: How many held-out rows may go from right to wrong, or a share such as ``"1%"``.
        max_drop: By how many points a held-out score may fall. With neither of these two, a drop
            that chance can't explain is refused.
        max_perplexity_rise: By how many percent a language model's perplexity may rise. The
            default is 5, for all rounds together.
        reference: A text file or a list of texts for a language model. Its first half is spared,
            and perplexity is measured on the second. By default the model writes its own.
        train: Fine-tune on ``learn`` under the pins, and then fix the rows that are still wrong.
        epochs: The passes of that training. The default suits the model.
        learning_rate: Its peak rate. The default suits the model.
        end: A language model must stop after each completion.
        freeze_date: Write today's date into a chat template that reads the clock.
        widen: Let an answer that ends inside one of the model's tokens grow to the whole token.
        query_only: Tune only how an embedding model reads queries, so that your index stays valid.
        lossy_images: Pin images even if the model doesn't see their depth or their transparency.
        memory: Working memory in GiB, beside the model and the pins.
        device: Where the model runs.
        distributed: Every process of ``torchrun`` makes this call, and they share the work. The
            first writes the folders. The others return the status ``assisted``.
        **options: The options for reading data, such as ``text_column``.

    Raises:
        TuningError: The pins can't hold, or not within the budget. Its ``result`` is a ``Refusal``.
        ConflictError: One input has two answers.
        ValueError: The input is malformed.
    """
    start = time.perf_counter()
    flags = {"end": end, "freeze_date": freeze_date, "widen": widen, "query_only": query_only}
    own: dict[str, Any] = {"tolerance": tolerance, "lossy_images": bool(lossy_images), **flags}
    with excused(distributed), calling(device, options, **own) as call, ExitStack() as stack:
        name, home, target = named(model), history_at(history), Path(named(out, "out"))
        data = {"learn": learn, "keep": keep, "holdout": holdout}
        sources = {role: call.sources(given, role) for role, given in data.items()}
        sources["reviewed"] = [] if reviewed is None else [call.source(reviewed, "reviewed")]
        if not (taught := sources["learn"] + sources["reviewed"]):
            raise ValueError("`learn=` names no data")
        if traffic is None and max_changed is not None:
            raise ValueError(
                "`max_changed=` is a budget on a log of inputs; name it with `traffic=`"
            )
        sources["traffic"] = [named(traffic)] if isinstance(traffic, str | os.PathLike) else []
        if not train and (epochs or learning_rate):
            raise ValueError("`epochs=` and `learning_rate=` need `train=True`")
        if train and distil_from is not None:
            raise ValueError("`distil_from=` is for a model that is trained already; drop `train=`")
        old = None if distil_from is None else named(distil_from, "distil_from")
        limits = Limits(max_flips, max_drop, max_perplexity_rise, max_changed)
        if limits.on_holdout and not sources["holdout"]:
            budget = "max_drop" if max_flips is None else "max_flips"
            raise ValueError(f"`{budget}=` is a budget on held-out rows; name them with `holdout=`")
        require_between("reach", reach, 0, 1)
        require_between("memory", memory, LEAST_GIB, MOST_GIB, "GiB")
        adapting.require_rank(lora_rank)
        files = given_files(serve)
        for runtime in served(serve):
            runtime_named(runtime)  # It may need a program.
        shared = Options(
            texts(params) or None,
            limits=limits,
            confidence=None if confidence == 0 else confidence,
            replace=replace,
            memory=int(memory * 2**30),
            distributed=distributed,
        )
        training = TrainingConfig(epochs, learning_rate, headroom=headroom) if train else None
        plan = Plan(shared, Method(headroom=headroom), reach, not no_vary, training)

        def prepare() -> tuple[Model, FixData, Plan]:
            ledger = own_ledger(name, home, needed=True)
            opened = Model.open(name, call, ledger, taught[0], home)
            _require_suitable(opened, plan, reference)
            opened.files, opened.serve = files, served(serve, opened.ledger.serve)
            adapted = adapting.begin(
                opened, plan, asked=lora, rank=lora_rank, grows=bool(new_label)
            )
            _require_served(opened)
            module, room = opened.task.module, Budget(shared.memory).cache
            tuned = choose(module, shared.params, opened.task.usual_parameters).values()
            stack.enter_context(reusing(module, tuned, room))
            given = read_data(opened, sources, texts(new_label))
            if given.new_labels and opened.lora:
                raise ValueError(f"a new adapter can't hold the new label {given.new_labels[0]!r}")
            settled = _settled(opened, adapted, serve, confidence, reference)
            return opened, given, _distilling(opened, settled, old, given, distil_share)

        if distributed and not leads():
            opened, given, plan = prepare()
            with suppress(TuningError):  # The first process speaks for all.
                solve(opened, completed(opened, given, plan, sources), plan)
            return FixResult(status="assisted")
        inputs = [
            name,
            home,
            old,
            *map(str, files.values()),
            str(reference) if isinstance(reference, str | Path) else None,
        ]
        with staged(target, [*inputs, *chain(*sources.values())]) as draft:
            found = run_round(*prepare(), sources, draft, traffic=traffic, bare=no_pins)
        return fix_result(*found, target, no_pins, call.notes, time.perf_counter() - start)


def _require_suitable(model: Model, plan: Plan, reference: object) -> None:
    task, options = model.task, plan.options
    if plan.training and task.generates:
        raise ValueError("`train=True` is not for language models; use pintune.protect for those")
    of_text = {"max_perplexity_rise": options.limits.max_perplexity_rise, "reference": reference}
    for keyword, value in of_text.items():
        if value is not None and not task.has_perplexity:
            raise ValueError(f"`{keyword}=` is for causal language models")
    reach = None if task.has_perplexity else plan.reach
    for keyword, value in {"confidence": options.confidence, "reach": reach}.items():
        if value and not task.probabilistic:
            raise ValueError(
                f"`{keyword}=` is for models that choose labels, and {model.name} does not"
            )


def _require_served(model: Model) -> None:
    model.require_runtimes(model.serve)
    copied = [name for name in model.serve if NAMED[name].given and name not in model.files]
    require_current(model.name, copied)
    for runtime in model.runtimes(model.serve):
        runtime.require_fit(model.task.module)


def _settled(
    model: Model, plan: Plan, serve: Any, confidence: float | None, reference: Any
) -> Plan:
    """With what the model's folder remembers, and the folders whose pins it learns."""
    model.serve = served(serve, adapting.suitable(model))
    model.serve = [*dict.fromkeys([*model.serve, *[adapting.MERGED] * model.adapted])]
    _require_served(model)
    if confidence is not None:
        model.inherited_confidence = None
    promised = model.ledger.confidence if confidence is None else plan.options.confidence
    options = replace(plan.options, confidence=promised, runtimes=model.runtimes(model.serve))
    config = replace(plan.config, reference=read_reference(model, reference))
    return replace(plan, options=options, config=config)


def _distilling(model: Model, plan: Plan, old: str | None, given: FixData, share: float) -> Plan:
    found = None if old is None else distillation(model, old, given, share)
    return replace(plan, config=replace(plan.config, distillation=found))
