"""Decoder classifiers find a text's end by the padding token, so pintune must not invent one."""

import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import pintune as pt
from tests.language import tiny
from tests.tune.test_streaming import Listed

PAD = 319


@pytest.fixture
def model():
    config = tiny.model("gpt2").config
    config.pad_token_id, config.num_labels = PAD, 4
    return transformers.GPT2ForSequenceClassification(config).eval()


def texts(*lengths):
    return [torch.randint(1, 300, (length,)) for length in lengths]


def batch(rows):
    ids = pad_sequence(rows, batch_first=True, padding_value=PAD)
    return {"input_ids": ids, "attention_mask": (ids != PAD).long()}


def alone(model, rows):
    return torch.cat([model(row[None]).logits.argmax(1) for row in rows])


@pytest.mark.parametrize("lengths", [(3, 5, 4), (4, 4), (9, 20)])
def test_sets_of_different_widths_hold_one_text_at_a_time(model, lengths):
    new, old = texts(*lengths), texts(*range(3, 15))
    y_new, y_old = (alone(model, new) + 1) % 4, alone(model, old)
    result = pt.tune(model, pt.Labels(batch(new), y_new), pt.Labels(batch(old), y_old))
    assert not result.skipped
    assert torch.equal(alone(model, new + old), torch.cat([y_new, y_old]))
    assert pt.verify(model, result.pins[::-1]).ok


def test_a_ragged_dataset_is_refused_where_zeros_are_no_padding(model):
    padded, rows = pt.Labels.record(model, batch(texts(3, 9))), texts(3, 5, 9)
    items = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in rows]
    with pytest.raises(ValueError, match="pad them to one length"):
        pt.verify(model, [padded, pt.Labels(Listed(items), alone(model, rows))])
