"""Find every use of the tuned parameters in a forward pass.

The autograd graph is the one place that shows them all: in a module called twice, outside any
module, or inside ``nn.MultiheadAttention``. Reading it needs no hook on the model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge

from pintune._jacobian.uses import Product, Use, recognise, shared_lookup


@dataclass(frozen=True)
class Graph:
    """Parameters are given by their position. One that is in neither field was not used."""

    uses: dict[int, list[Use]]
    opaque: set[int]  # Used in a way that has no factored form.
    custom: set[str]  # The names of custom autograd functions.


def survey(outputs: Tensor, parameters: Sequence[Tensor]) -> Graph:
    position = {get_gradient_edge(p).node: i for i, p in enumerate(parameters) if p.requires_grad}
    uses: dict[int, list[Use]] = {}
    opaque, custom = set(), set()
    pending: list[Any] = [outputs.grad_fn] if outputs.grad_fn else []
    seen = set(pending)
    while pending:
        node = pending.pop()
        if isinstance(node, BackwardCFunction):
            custom.add(type(node).__name__.removesuffix("Backward"))
        for slot, (child, _) in enumerate(node.next_functions):
            if child is None:
                continue
            leaf, transposed = _through_transposes(child)
            if (index := position.get(leaf)) is not None:
                if use := recognise(node, slot, parameters[index].shape, transposed):
                    uses.setdefault(index, []).append(use)
                else:
                    opaque.add(index)
            elif (table := _table_of(child, position)) is not None and (
                use := shared_lookup(node, child, parameters[table].shape)
            ):
                uses.setdefault(table, []).append(use)
            elif child not in seen:
                seen.add(child)
                pending.append(child)
    opaque |= {index for index, found in uses.items() if len({*map(_form, found)}) > 1}
    return Graph({i: found for i, found in uses.items() if i not in opaque}, opaque, custom)


def gradients_at(uses: Sequence[Use], totals: Sequence[Tensor]) -> dict[Any, Tensor]:
    """The gradients of each of ``totals`` at the nodes of ``uses``, stacked. None for weights."""
    nodes = list(dict.fromkeys(use.node for use in uses))
    if not nodes:
        return {}
    edges = [GradientEdge(node, 0) for node in nodes]
    passes = [torch.autograd.grad(t, edges, retain_graph=True, allow_unused=True) for t in totals]
    return {
        node: torch.stack(grads) if len(grads) > 1 else grads[0][None]
        for node, grads in zip(nodes, zip(*passes, strict=True), strict=True)
        if grads[0] is not None and grads[0].numel()  # An expert may get no rows.
    }


def _table_of(node: Any, position: Mapping[Any, int]) -> int | None:
    """The parameter in which ``node`` looks up rows, if it does."""
    return position.get(node.next_functions[0][0]) if node.name() == "EmbeddingBackward0" else None


def _through_transposes(node: Any) -> tuple[Any, bool]:
    transposed = False
    while node.name() == "TBackward0" or (
        node.name() == "PermuteBackward0" and getattr(node, "_saved_dims", None) == (1, 0)
    ):
        node, transposed = node.next_functions[0][0], not transposed
    return node, transposed


def _form(use: Use) -> tuple[bool, bool] | None:
    """Uses of one form add up as more tokens. Mixed ones, as in a tied embedding, don't."""
    return (use.flipped, use.lookup) if isinstance(use, Product) else None
