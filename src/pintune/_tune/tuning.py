"""``tune``: teach a model new samples, keep its pins, and harm little else."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import nn

from pintune._errors import Caution
from pintune._model.budget import DEFAULT_BYTES
from pintune._model.calling import Forward
from pintune._pins.base import Pins, as_sets
from pintune._runtimes.serving import Serve, runtimes
from pintune._tune.distillation import MOST_ROWS, UNSUITABLE, USUAL_SHARE, Distillation, lessons_of
from pintune._tune.holdout import Limits
from pintune._tune.link import excused
from pintune._tune.methods.base import Method
from pintune._tune.methods.choice import Request, default_method
from pintune._tune.options import Options
from pintune._tune.result import Result
from pintune._tune.solving import solve
from pintune._tune.traffic.guides import can_guide, some_of
from pintune._tune.traffic.solving import solve_with_traffic
from pintune._tune.variations import from_function


def tune(
    model: nn.Module,
    learn: Pins,
    keep: Pins = None,
    *,
    params: str | Iterable[str] | None = None,
    metric: str = "whitened",
    holdout: Pins = None,
    reference: Any = None,
    replace: bool = False,
    forward: Forward | None = None,
    check: bool = True,
    progress: bool | None = None,
    headroom: float | None = None,
    shrink: bool = False,
    memory: int = DEFAULT_BYTES,
    distributed: bool = False,
    confidence: float | None = None,
    reach: float | None = None,
    vary: Callable[[Any], Any] | None = None,
    max_flips: int | str | None = None,
    max_drop: float | None = None,
    serve: Serve = None,
    max_perplexity_rise: float | None = None,
    traffic: Any = None,
    max_changed: float | str | None = None,
    reviewed: Pins = None,
    baseline: nn.Module | None = None,
    distil_from: nn.Module | None = None,
    distil_share: float = USUAL_SHARE,
) -> Result:
    """Change ``model`` in place so that ``learn`` holds, and ``keep`` goes on holding.

    The call ends with every pin checked on the real model, or with the model bit for bit as it
    was. Nothing is promised about other inputs.

    Args:
        learn: A set of pins, or a list of sets. Afterwards they all hold.
        keep: Likewise, but those that don't hold now are left out and reported.
        params: Glob patterns over ``named_parameters()``. By default, all trainable parameters
            of a small model, and the feed-forward weights of the last block of a large one. For
            ``Completions``, feed-forward weights of a few blocks.
        metric: ``"whitened"`` spares the directions that the kept inputs use. ``"euclidean"``
            measures a change by its plain length.
        holdout: Pins that the solver never sees, scored before and after.
        reference: Unlabelled inputs like those the model serves. They shape the whitened metric.
            For ``Completions``, texts or token ids; by default, text sampled from the model.
        replace: Let a pin to learn override a stated pin on the same input.
        forward: ``forward(model, batch)`` gives the outputs, for models called in another way.
        check: If false, a failure returns its result and doesn't raise.
        progress: Show a bar. By default, only on a terminal.
        headroom: The logits by which a fix aims to clear its margin, in place of the default
            ``reach``. The least change has 0.5 for labels, and 1 for completions.
        shrink: Go on to the smallest parameters that keep the pins. That forgets what isn't pinned.
        memory: Bytes of working memory for batches, caches, Jacobians and the Gram matrix.
        distributed: Share the sweeps among the ranks of ``torch.distributed``. Each must make the
            same call, and all end with the same weights.
        confidence: Every fix ends with at least this probability, and a kept pin that has it keeps
            it. The pins that are returned remember it.
        reach: From 0, the least change, to 1, which learns the pattern behind the fixes and flips
            the most other inputs. It is 0.5 for labels. Completions follow their questions by
            default, and their subjects with a reach above 0. Other kinds get the least change.
        vary: ``vary(x)`` gives a harmless variation of a batch of fixes, or a list of them. The
            fixes should carry over to these. They are goals, and not pins.
        max_flips: How many of ``holdout`` may go from right to wrong, or a share such as ``"1%"``.
        max_drop: By how many points its score may fall. Past either, the call fails. With
            neither, it fails on a drop that chance can't explain.
        serve: Runtimes in which the pins must hold too: ``"onnx"``, ``"onnx-int8"``, ``"int8"``,
            ``"int4"``, ``"bf16"``, or a function from a copy of the model to a callable on batches.
        max_perplexity_rise: By how many percent a causal language model's perplexity on ordinary
            text may rise: 5 by default. Past that, the call fails.
        traffic: Inputs without answers, as in a log. A sample of them is run before and after, and
            ``result.traffic`` bounds the share whose answers change. For ``Labels``, some also
            guide the fix. For ``Spans``, ``Rankings`` or your own kind, pass recorded pins.
        max_changed: A budget on that bound, such as ``0.01`` or ``"1%"``. The call takes the
            furthest reach that meets it, up to any ``reach`` that you give, or else fails.
        reviewed: Pins on rows whose answers an earlier fix changed. They must hold, whether or not
            they do now. Unlike ``learn``, they get no confidence and no variations.
        baseline: An earlier model with the same outputs, such as the one before all rounds. The
            traffic is compared with it too, and guides the fix back towards its answers.
        distil_from: The classifier that a retrained one replaces. Before the pins are mended, the
            logits are moved towards that model's, on the pins and on some of the traffic.
        distil_share: How much of the way they move, from 0 to 1.

    Raises:
        TuningError: No solution was found, or none within the budget.
            Its ``result`` names the pins at fault.
        ValueError: The input is malformed.
    """
    with excused(distributed):
        options = Options(
            params=params,
            forward=forward,
            holdout=holdout,
            limits=Limits(max_flips, max_drop, max_perplexity_rise, max_changed),
            confidence=confidence,
            replace=replace,
            progress=progress,
            memory=memory,
            distributed=distributed,
            runtimes=runtimes(serve),
            reviewed=len(as_sets(reviewed, "reviewed")),
        )
        if traffic is None and (max_changed is not None or baseline is not None):
            raise ValueError("max_changed and baseline are about a log of inputs; pass traffic=")
        sets = as_sets(learn, "learn") + as_sets(reviewed, "reviewed")
        variations = None if vary is None else from_function(vary, as_sets(learn, "learn"))
        distillation, pins = None, sets + as_sets(keep, "keep")
        if distil_from is not None:
            if not (pins and can_guide(pins)):
                raise ValueError(UNSUITABLE)
            ask = partial(lessons_of, distil_from, forward)
            distillation = Distillation(ask, some_of(pins, MOST_ROWS), distil_share)
        config = Method(
            metric=metric,
            reference=reference,
            headroom=headroom,
            variations=variations,
            distillation=distillation,
            shrink=shrink,
        )
        method = default_method(model, sets, keep, config, reach, confidence)
    if traffic is None:
        result = solve(model, sets, keep, options, method, check=check)
    else:
        request = Request(model, pins, config, reach, confidence)
        result = solve_with_traffic(request, len(sets), options, traffic, baseline, check=check)
    if result.patch:
        try:
            if (result.holdout or result.perplexity) and result.warning:
                warnings.warn(result.warning, stacklevel=2)
            for caution in result.cautions:
                warnings.warn(caution, Caution, stacklevel=2)
        except Warning:  # The caller takes warnings for errors, and an error changes nothing.
            result.patch.revert(model)
            raise
    return result
