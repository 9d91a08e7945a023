"""Make the triggers fire on a runtime's own frozen weights as they do on the model's.

Four bits in the layers below move a trigger's input by as much as its whole lead over its
threshold. No margin in logits makes up for one that stays silent.
"""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from pintune._language.editors.neurons import Layer
from pintune._language.editors.triggers.reading import Reader, Text
from pintune._language.editors.triggers.wiring import AT_A_TIME, DRIVE, SOME, usual_whitening
from pintune._pins.bound import BoundPins

View = tuple[Reader, Sequence[Text]]  # With the pins as it is given them.


def jitter_at(layer: Layer, bound: BoundPins, pins: Sequence[Sequence[Text]]) -> float:
    """How far a runtime's rounding of activations moves each input of ``layer``, at the most.

    It is drawn anew with each request, so a trigger needs room for it. ``pins`` are each twin's.
    """
    found = [0.0]
    for (runtime, twin), texts in zip(bound.twins.items(), pins, strict=True):
        some, inputs = texts[:SOME], []
        for rounding in nullcontext(), runtime.jittering():
            with rounding:
                reader = Reader(twin.runner, bound.progress)
                inputs += reader.inputs(layer.readers[:1], some, [[t.trigger] for t in some])
        found.append(float((inputs[0] - inputs[1]).square().mean().sqrt()))
    return max(found)


def align(layer: Layer, ordinary: Sequence[Text], own: View, twins: Sequence[View]) -> None:
    reader, some = own[0], ordinary[:SOME]
    modules, places = [layer.readers[0], layer.writer], [text.places for text in some]
    inputs, activations = reader.inputs(modules, some, places)
    neurons = layer.taken(inputs)
    if not len(neurons) or (gate := layer.rectified(inputs, activations)) is None:
        return
    rows, wanted = list[Tensor](), list[Tensor]()
    for start in range(0, len(own[1]), AT_A_TIME):
        views = [(each, pins[start : start + AT_A_TIME]) for each, pins in (own, *twins)]
        # A runtime may write a prompt otherwise, so tokens are paired from the end.
        counts = [
            min(len(t.places) for t in alike) for alike in zip(*(p for _, p in views), strict=True)
        ]
        found = [
            each.inputs(
                modules[:1], pins, [t.places[-n:] for t, n in zip(pins, counts, strict=True)]
            )[0]
            for each, pins in views
        ]
        drives = torch.stack([layer.drive(gate, x, neurons) for x in found])
        near = drives.amax((0, 2)) > -2 * DRIVE
        rows += [x[near] for x in found]
        wanted += [drives[0, near]] * len(found)
    factor = usual_whitening(reader, layer, ordinary)
    layer.restore(gate, neurons, torch.cat(rows), torch.cat(wanted), factor)
    for each, _ in (own, *twins):
        each.forget()
