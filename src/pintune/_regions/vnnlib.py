"""VNN-LIB files. One states inputs and outputs that must never occur together."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import accumulate, chain, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pintune._errors import explained
from pintune._files import FilePath
from pintune._runtimes.names import require_extra

SUFFIX = ".vnnlib"
MOST_BYTES, DEEPEST, MOST_CASES, MOST_NUMBERS = 50 * 2**20, 100, 10_000, 2**24
_NUMBER = re.compile(r"(?<![\w.])([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,3})?)(?=[\s)])")
_DECLARED = re.compile(r"\(\s*declare-const\s+([XY])_(\d{1,8})\s+Real\s*\)")
_SIGNS = {"LessEqual": [1], "LessThan": [1], "GreaterEqual": [-1], "GreaterThan": [-1]}
_SIGNS["Equal"] = [1, -1]

_Terms = dict[tuple[str, int] | None, float]  # Weights by variable, and a constant.


class _Inequality(NamedTuple):
    """``Σ weight · variable + constant ≤ 0``, of inputs or of outputs."""

    of_inputs: bool
    weights: dict[int, float]
    constant: float


def read_property(path: FilePath) -> tuple[Tensor, Tensor, Tensor]:
    """The low and the high corners of its boxes, and the clauses that must hold in each."""
    require_extra("a VNN-LIB file", "regions")
    with explained(f"cannot read {path} as VNN-LIB"):
        if Path(path).stat().st_size > MOST_BYTES:
            raise ValueError(f"it has more than {MOST_BYTES:,} bytes")
        query = _parsed(Path(path).read_text("utf-8-sig", "replace"))
        inputs, outputs = _sizes(query.networks)
        if math.prod(_count(own.expr) for own in query.assertions) > MOST_CASES:
            raise ValueError(f"its alternatives make more than {MOST_CASES:,} cases")
        each = [[_case(case) for case in own.expr.to_dnf()] for own in query.assertions]
        return _regions(each, inputs, outputs)


def _parsed(text: str) -> Any:
    """The library reads version 2, so a file of version 1 is reworded, line by line."""
    import vnnlib

    text = re.sub(";.*", "", text)
    if (
        max(accumulate(1 if c == "(" else -1 for c in re.findall("[()]", text)), default=0)
        > DEEPEST
    ):
        raise ValueError(f"it is nested more than {DEEPEST} deep")
    if "vnnlib-version" not in text:
        declared = _DECLARED.findall(text)
        x, y = (1 + max((int(i) for v, i in declared if v == own), default=-1) for own in "XY")
        if not (x and y):
            raise ValueError("it must declare its inputs as X_0, X_1, … and its outputs as Y_0, …")
        text = _NUMBER.sub(_spelt_out, _DECLARED.sub("", text))
        text = re.sub(r"\(\s*=\s", "(== ", re.sub(r"\b([XY])_(\d+)\b", r"\1[\2]", text))
        network = f"(declare-input X real [{x}]) (declare-output Y real [{y}])"
        text = f"(vnnlib-version <2.0>) (declare-network f {network}) {text}"
    try:
        return vnnlib.parse_query_string(text)
    except vnnlib.VNNLibException as error:
        with suppress(json.JSONDecodeError):
            first = json.loads(str(error))["errors"][0]
            place = f"line {first['line']}, at {first['offendingSymbol']}"
            raise ValueError(f"{place}: {first['message']}") from None
        raise


def _spelt_out(number: re.Match[str]) -> str:
    digits = f"{Decimal(number[0]):f}"
    return digits if "." in digits else f"{digits}.0"


def _sizes(networks: Sequence[Any]) -> tuple[int, int]:
    first = networks[0]
    if networks[1:] or first.hidden or len(first.inputs) != 1 or len(first.outputs) != 1:
        raise ValueError("it must be about one network, with one input and one output")
    inputs, outputs = (math.prod(own[0].shape) for own in (first.inputs, first.outputs))
    if max(inputs, outputs) > MOST_NUMBERS:
        raise ValueError(f"it has more than {MOST_NUMBERS:,} inputs or outputs")
    return inputs, outputs


def _count(expression: Any) -> int:
    kind = type(expression).__name__
    if kind not in ("And", "Or"):
        return 1
    return (sum if kind == "Or" else math.prod)(map(_count, expression.args))


def _case(comparisons: Sequence[Any]) -> list[_Inequality]:
    return [*chain.from_iterable(map(_inequalities, comparisons))]


def _inequalities(comparison: Any) -> Iterator[_Inequality]:
    if (kind := type(comparison).__name__) not in _SIGNS:
        raise ValueError("it says that two values differ; write that with < and >")
    terms = _summed([comparison.lhs], [comparison.rhs])
    constant, roles = terms.pop(None, 0.0), {role for role, _ in filter(None, terms)}
    weights = {variable[1]: weight for variable, weight in terms.items() if variable}
    of_inputs = roles == {"Input"}
    if len(roles) != 1 or not any(weights.values()) or (of_inputs and len(weights) > 1):
        raise ValueError(
            "a comparison must bound one input, or be of outputs alone, since a region is a box"
        )
    for sign in _SIGNS[kind]:
        strict = kind.endswith("Than") and not of_inputs
        own = math.nextafter(sign * constant, math.inf) if strict else sign * constant
        yield _Inequality(of_inputs, {at: sign * w for at, w in weights.items()}, own)


def _linear(expression: Any) -> _Terms:
    """The library's own would drop small weights."""
    match type(expression).__name__:
        case "Var":
            at = np.ravel_multi_index(expression.indices or [0], expression.shape or [1])
            return {(expression.kind.name, int(at)): 1.0}
        case "Negate":
            return _summed([], [expression.expr])
        case "Plus":
            return _summed(expression.args, [])
        case "Minus":
            return _summed([expression.head], expression.rest)
        case "Multiply":
            first, *rest = sorted(map(_linear, expression.args), key=lambda own: [*own] == [None])
            if any([*own] != [None] for own in rest):
                raise ValueError("it multiplies two variables")
            return {key: w * math.prod(own[None] for own in rest) for key, w in first.items()}
    return {None: float(expression.value)}


def _summed(added: Sequence[Any], subtracted: Sequence[Any]) -> _Terms:
    total: _Terms = {}
    for sign, parts in (1, added), (-1, subtracted):
        for key, weight in chain.from_iterable(_linear(own).items() for own in parts):
            total[key] = total.get(key, 0.0) + sign * weight
    return total


def _regions(
    assertions: Sequence[Sequence[Sequence[_Inequality]]], inputs: int, outputs: int
) -> tuple[Tensor, Tensor, Tensor]:
    """A case of unsafe outputs is ruled out where one of its inequalities fails."""
    always = [own for cases in assertions if len(cases) == 1 for own in cases[0]]
    widest = _narrowed(np.array([[-math.inf], [math.inf]]).repeat(inputs, 1), always)
    shared, found = [own for own in always if not own.of_inputs], dict[bytes, list[Any]]()
    for parts in product(*(cases for cases in assertions if len(cases) > 1)):
        box = _narrowed(widest, case := [*chain(*parts)])
        if (box[0] > box[1]).any():
            continue
        if len(open_ended := (~np.isfinite(box)).any(0).nonzero()[0]):
            raise ValueError(f"the input X_{open_ended[0]} needs a lower bound and an upper one")
        if not (clause := shared + [own for own in case if not own.of_inputs]):
            raise ValueError("it says nothing of the outputs, so no network could meet it")
        found.setdefault(box.tobytes(), []).append(clause)
        if len(found) * inputs > MOST_NUMBERS:
            raise ValueError(f"its boxes have more than {MOST_NUMBERS:,} numbers")
    if not found:
        raise ValueError("no input lies within its bounds")
    boxes = torch.tensor(np.stack([np.frombuffer(key) for key in found])).view(-1, 2, inputs)
    return boxes[:, 0], boxes[:, 1], _clauses([*found.values()], outputs)


def _narrowed(box: np.ndarray, inequalities: Sequence[_Inequality]) -> np.ndarray:
    box = box.copy()
    for _, weights, constant in (own for own in inequalities if own.of_inputs):
        ((at, weight),) = weights.items()
        end = int(weight > 0)
        box[end, at] = (min if end else max)(box[end, at], -constant / weight + 0.0)
    return box


def _clauses(regions: Sequence[Sequence[Sequence[_Inequality]]], outputs: int) -> Tensor:
    """Short lists repeat."""
    shape = len(regions), max(map(len, regions)), max(map(len, chain(*regions))), outputs + 1
    if math.prod(shape) > MOST_NUMBERS:
        raise ValueError(f"its conditions have more than {MOST_NUMBERS:,} numbers")
    found = np.zeros(shape)
    for region, clause, choice in np.ndindex(shape[:3]):
        own = regions[region][clause % len(regions[region])]
        _, weights, constant = own[choice % len(own)]
        found[region, clause, choice, [*weights, -1]] = [*weights.values(), constant + 0.0]
    if not np.isfinite(found).all():
        raise ValueError("it has a number that is too large")
    return torch.from_numpy(found)
