import json
from pathlib import Path

import numpy as np
import pytest
import sentence_transformers as st
import torch
import transformers

import pintune as pt
from tests.kit import run, texts, write
from tests.tasks.tiny import bert, bert_tokenizer, embedder, leads, saved, swapped, triples
from tests.zoo import bits

pytestmark = pytest.mark.usefixtures("here")
COLUMNS = "query,positive,negative"
PROMPTS = {"query": "ka ke ", "document": "pu "}
WIDE = {"hidden_size": 96, "intermediate_size": 384, "num_hidden_layers": 3}  # Worth caching.


def cross_encoder(**sizes):
    model = bert("ForSequenceClassification", num_labels=1, **sizes)
    return st.CrossEncoder(saved("base", model, bert_tokenizer()))


def fix(model, *flags):
    rows = triples(model, 12, 1)
    wanted = swapped(rows[:2]) + rows[2:8]
    for name, part in {"learn": wanted[:2], "keep": wanted[2:], "holdout": rows[8:]}.items():
        flags += f"--{name}", write(f"{name}.csv", COLUMNS, part)
    return wanted, run("fix", "base", *flags, "--out", "v", "--json")


def test_a_cross_encoder_serves_its_fixes_and_is_still_a_classifier_of_pairs():
    wanted, outcome = fix(cross_encoder(), "--serve", "onnx")
    assert min(leads(st.CrossEncoder("v"), wanted)) > 0
    assert outcome.json["ndcg"]["before"] == 100
    assert transformers.AutoModelForSequenceClassification.from_pretrained("v").num_labels == 1
    assert run("predict", "base", "learn.csv").predictions == ["negative"] * 2
    assert all(float(r["score"]) > 0 for r in run("predict", "v", "learn.csv", "--scores").rows)
    run("verify", "base", "--pins", "v", code=1)
    run("verify", "v/onnx/model.onnx")
    write("pairs.csv", "text,text_pair", [["ba", "be"]])
    assert run("predict", "base", "pairs.csv").predictions in (["0"], ["1"])


def test_an_embedder_says_that_the_index_is_stale():
    (model := embedder(prompts=PROMPTS)).save("base")
    wanted, outcome = fix(model, "--serve", "onnx-int8")
    assert min(leads(st.SentenceTransformer("v"), wanted)) > 0
    assert "stale" in outcome.err
    assert run("predict", "v", "learn.csv", "--serve", "onnx-int8").predictions == ["positive"] * 2
    run("undo", "v", "--out", "back")
    assert bits(st.SentenceTransformer("back"))["tensors"] == bits(model)["tensors"]


def test_the_query_side_alone_leaves_every_documents_vector_over_rounds():
    (model := embedder(prompts=PROMPTS)).save("base")
    wanted, _ = fix(model, "--query-only")
    more = swapped(triples(st.SentenceTransformer("v"), 1, 9))
    run("fix", "v", "--learn", write("more.csv", COLUMNS, more), "--out", "w")
    tuned = st.SentenceTransformer("w")
    assert min(leads(tuned, wanted + more)) > 0
    assert np.array_equal(*(own.encode_document(texts(5, 7)) for own in (model, tuned)))
    run("verify", "w")


@pytest.mark.parametrize(
    "settings",
    [
        {"similarity_fn_name": "dot", "pooling": "cls"},
        {"similarity_fn_name": "euclidean", "pooling": "max", "truncate_dim": 8},
        {"similarity_fn_name": "manhattan", "pooling": "lasttoken"},
        {"prompts": PROMPTS, "include_prompt": False},
        {"prompts": {"other": "lo "}, "default_prompt_name": "other"},
    ],
    ids=str,
)
@pytest.mark.parametrize("query_only", [False, True])
def test_the_verdict_is_that_of_the_models_own_calls(settings, query_only):
    model = embedder(**settings)
    rows = triples(model, 20, 3)
    pins = pt.Rankings(model, *zip(*rows + swapped(rows), strict=True), query_only=query_only)
    assert (pt.verify(model, pins).slack[0] > 0).tolist() == [True] * 20 + [False] * 20
    recorded = pt.Rankings.record(model, *zip(*swapped(rows), strict=True), query_only=query_only)
    assert pt.verify(model, recorded).ok


@pytest.mark.parametrize("make", [cross_encoder, lambda **sizes: embedder(sizes=sizes)])
def test_the_frozen_blocks_are_not_run_at_each_step(make):
    model, grads = make(**WIDE), []
    rows = triples(model, 10, 1)
    learn, keep = (pt.Rankings(model, *zip(*r, strict=True)) for r in (swapped(rows[:3]), rows[3:]))
    layer = next(m for name, m in model.named_modules() if name.endswith("0.intermediate.dense"))
    layer.register_forward_hook(lambda *_: grads.append(torch.is_grad_enabled()))
    result = pt.tune(model, learn, keep, params="*layer.2.*.dense.weight")
    assert min(leads(model, swapped(rows[:3]) + rows[3:])) > 0
    assert len(result.history) >= 1
    assert sum(grads) <= 2  # Those that find the prefix.


def test_a_cycle_is_a_conflict_and_a_recorded_order_in_it_gives_way():
    model, (a, b, c) = embedder(), texts(3, 1)
    first, second = (
        pt.Rankings(model, ["ka"] * 2, [a, b], [b, c]),
        pt.Rankings(model, ["ka"], [c], [a]),
    )
    with pytest.raises(pt.ConflictError, match="learn row 0, learn row 1 and keep row 0") as caught:
        pt.tune(model, first, second)
    assert caught.value.result.reason is pt.Reason.CYCLE
    second.recorded = True
    assert pt.tune(model, first, second).replaced == [(0, 0)]


@pytest.mark.parametrize(
    ("rows", "code", "message"),
    [
        ([["ka", "ba", "BA"]], 2, "row 3: the positive and the negative are the same"),
        ([["ka", "ba " * 50, "be"]], 2, "row 3: the query with a document is too long"),
        ([["ka", "be", "bi"], ["ka", "bi", "ba"]], 1, "form a cycle:\n  learn.csv, row 2"),
    ],
)
def test_a_bad_row_is_named(rows, code, message):
    cross_encoder()
    write("learn.csv", COLUMNS, [["ka", "ba", "be"], *rows])
    assert message in run("fix", "base", "--learn", "learn.csv", "--out", "v", code=code).err


def test_no_pickle_is_opened_and_no_foreign_class_is_imported():
    model = embedder()
    model.append(st.sentence_transformer.modules.Dense(32, 8))
    model.save("base")
    write("rows.csv", COLUMNS, [["ka", "ba", "be"]])
    Path("base/2_Dense/model.safetensors").unlink()
    torch.save(model[2].state_dict(), "base/2_Dense/pytorch_model.bin")
    assert "pickle" in run("predict", "base", "rows.csv", code=2).err
    modules = json.loads(Path("base/modules.json").read_text())
    Path("base/modules.json").write_text(json.dumps([modules[0] | {"type": "mine.Layer"}]))
    assert "mine.Layer" in run("predict", "base", "rows.csv", code=2).err


def test_a_lead_that_the_sigmoid_rounds_away_does_not_hold():
    model = cross_encoder()
    pins = pt.Rankings(model, *zip(*triples(model, 3, 0), strict=True))
    assert (pt.verify(model, pins).slack[0] > 0).all()
    model.model.classifier.bias.data += 30
    assert (pt.verify(model, pins).slack[0] <= 0).all()


def test_predictions_with_their_leads_are_verified():
    write("a.csv", COLUMNS, swapped(triples(cross_encoder(), 1, 0)))
    run("fix", "base", "--learn", "a.csv", "--out", "v")
    write(
        "said.csv",
        f"{COLUMNS},prediction,score",
        [[*run("predict", "v", "a.csv").rows[0].values(), 2.5]],
    )
    assert run("verify", "--pins", "v", "--predictions", "said.csv", "--json").json["ok"]


def test_a_servers_lead_is_held_to_the_confidence():
    write("a.csv", COLUMNS, [row := swapped(triples(cross_encoder(), 1, 0))[0]])
    run("fix", "base", "--learn", "a.csv", "--confidence", 0.6, "--out", "v")
    for lead, code in {0.41: 0, 0.4: 1}.items():  # The sigmoid is 0.6 at 0.405.
        write("said.csv", f"{COLUMNS},prediction,score", [[*row, "positive", lead]])
        run("verify", "--pins", "v", "--predictions", "said.csv", code=code)
