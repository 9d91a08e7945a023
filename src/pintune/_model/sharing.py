"""A second model on the tensors of a first."""

import copy
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

from torch import Tensor, nn


def sharing(
    model: nn.Module, others: Mapping[str, Tensor], modules: Iterable[nn.Module] = ()
) -> Any:
    """With frozen ``others`` for the parameters of those names, and those very ``modules``."""
    memo: dict[int, Any] = {
        id(own): own for own in chain(model.parameters(), model.buffers(), modules)
    }
    for name, value in others.items():
        memo[id(model.get_parameter(name))] = nn.Parameter(value, requires_grad=False)
    return copy.deepcopy(model, memo)


def values_of(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter.detach() for name, parameter in model.named_parameters()}
