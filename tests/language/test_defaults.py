import pytest
import torch
import transformers

import pintune as pt
from pintune._language.metric import whitened_by_tokens
from pintune._model.budget import Budget
from pintune._model.calling import Caller
from pintune._model.parameters import choose
from pintune._progress import Progress
from pintune._tune.methods.choice import default_method
from tests.language import tiny


@pytest.mark.parametrize(
    ("edits", "recorded", "blocks"), [(1, 0, 4), (50, 200, 4), (100, 0, 6), (500, 0, 8)]
)
def test_more_edits_get_more_blocks_and_recorded_pins_do_not_count(edits, recorded, blocks):
    config = transformers.GPT2Config(vocab_size=320, n_embd=8, n_head=2, n_layer=12)
    model, tokenizer = transformers.GPT2LMHeadModel(config), tiny.tokenizer("gpt2")
    sets = [
        pt.Completions(tokenizer, ["Peru is"] * edits, [" Lima"] * edits, [""] * edits),
        pt.Completions.record(model, tokenizer, ["Chile is"] * recorded, max_new_tokens=1),
    ]
    expected = [f"transformer.h.{block}.mlp.c_proj.weight" for block in range(1, blocks + 1)]
    assert list(choose(model, None, default_method(model, sets, reach=0).parameters)) == expected


def test_output_directions_that_the_margins_depend_on_cost_more():
    model = tiny.model("llama")
    layer, ids = model.model.layers[1].mlp.down_proj, torch.randint(4, 320, (64, 16))
    weighted = [(row, [1.0] * len(row)) for row in ids.tolist()]
    continued = [(row[:1], row[1:]) for row in ids.tolist()]
    call = Caller(model, None)
    metric = whitened_by_tokens(call, [layer.weight], weighted, continued, Budget(), Progress())
    whitener = metric.whiteners[0]

    states = []
    with layer.register_forward_hook(lambda module, args, output: states.append(output)):
        loss = model(ids, labels=ids).loss
    gradients = torch.autograd.grad(loss, states)[0].flatten(0, 1)
    directions = torch.linalg.svd(gradients, full_matrices=False).Vh
    reach = whitener.outputs.times(directions).norm(dim=1)
    assert reach[:4].mean() < 0.8 * reach[-4:].mean()
