"""Find the classification head of any architecture, and change its number of classes."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from pintune._huggingface.adapters import plain_name
from pintune._model.head import resized_rows


def head_names(architecture: Any, config: Any) -> set[str]:
    """The parameters whose shape depends on the number of classes."""

    def shapes(classes: int) -> dict[str, torch.Size]:
        changed = copy.deepcopy(config)
        name_classes(changed, [str(i) for i in range(classes)])
        with torch.device("meta"):
            model = architecture.from_config(changed, trust_remote_code=False)
        return {name: parameter.shape for name, parameter in model.named_parameters()}

    two, three = shapes(2), shapes(3)
    return {name for name in two if two[name] != three[name]}


def name_classes(config: Any, names: Sequence[str]) -> None:
    config.id2label = dict(enumerate(names))
    config.label2id = {name: index for index, name in enumerate(names)}


def relabel(model: Any, architecture: Any, names: Sequence[str]) -> None:
    head = head_names(architecture, model.config)
    found = {name: p for name, p in model.named_parameters() if plain_name(name) in head}
    if {plain_name(name) for name, p in found.items() if p.requires_grad} != head:
        raise ValueError(
            "this adapter cannot take a new label, since it does not hold the classification "
            "head; list the head in its modules_to_save, or merge it into its base model"
        )
    for name, parameter in found.items():
        owner, _, attribute = name.rpartition(".")
        layer = model.get_submodule(owner)
        rows = resized_rows(parameter, len(names))
        if ".original_module." in name:
            rows.zero_()  # as it will be when loaded again
        setattr(layer, attribute, nn.Parameter(rows, parameter.requires_grad))
        layer.out_features = len(names)
    for module in model.modules():
        if "num_labels" in vars(module):
            module.num_labels = len(names)
    name_classes(model.config, names)
