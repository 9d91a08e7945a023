import json
import shutil
from pathlib import Path

import onnxruntime
import pytest
import torch
import transformers

import pintune as pt
from tests.kit import run, texts, write
from tests.tasks.tiny import answer_of, bert, bert_tokenizer, saved, write_lines

pytestmark = pytest.mark.usefixtures("here")
PAIRS = [(q[:8], f"{c} {q}") for q, c in zip(texts(10, 1), texts(10, 2), strict=True)]
COLUMNS = "question,context,answer"


@pytest.fixture
def base():
    return saved("base", bert("ForQuestionAnswering"), bert_tokenizer())


def answers(folder, pairs, unanswerable=False):
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(folder)
    return [answer_of(model, bert_tokenizer(), *pair, unanswerable) for pair in pairs]


def test_answers_hold_after_a_reload_and_in_onnx(base):
    before, wanted = answers(base, PAIRS), [context[3:8] for _, context in PAIRS[:2]]
    assert before[:2] != wanted
    write("learn.csv", COLUMNS, [[*pair, a] for pair, a in zip(PAIRS, wanted, strict=False)])
    write("keep.csv", "question,context", PAIRS[2:8])
    write("held.csv", COLUMNS, [[*p, a] for p, a in zip(PAIRS[8:], before[8:], strict=True)])
    files = "--learn", "learn.csv", "--keep", "keep.csv", "--holdout", "held.csv"
    found = run("fix", base, *files, "--confidence", 0.5, "--serve", "onnx", "--out", "v", "--json")
    assert answers("v", PAIRS[:8]) == wanted + before[2:8]
    assert found.json["f1"]["before"] == 100
    for flags in ([], ["--serve", "onnx"]):
        assert run("predict", "v", "learn.csv", *flags).predictions == wanted
    assert f"<mark>{wanted[0]}</mark>" in Path("v.pintune/report.html").read_text()
    session = onnxruntime.InferenceSession("v/onnx/model.onnx")
    assert [own.name for own in session.get_outputs()] == ["start_logits", "end_logits"]
    run("verify", "v/onnx/model.onnx", "--pins", "learn.csv")
    run("verify", base, "--pins", "learn.csv", code=1)


def test_squads_json_with_questions_that_have_no_answer(base):
    context = "ba be bi bo bu da"
    questions = [
        {"question": "ka", "answers": [{"text": "bi bo", "answer_start": 6}]},
        {"question": "ke", "answers": [], "is_impossible": True},
    ]
    document = {"data": [{"paragraphs": [{"context": context, "qas": questions}]}]}
    Path("a.json").write_text(json.dumps(document, indent=1))
    run("fix", base, "--learn", "a.json", "--out", "v")
    assert answers("v", [("ka", context), ("ke", context)], True) == ["bi bo", None]
    assert run("predict", "v", "a.json").predictions == ["bi bo", "(no answer)"]
    nested = {"text": ["bi bo"], "answer_start": [6]}
    write_lines("b.jsonl", [{"question": "ka", "context": context, "answers": nested}])
    run("verify", "v", "--pins", "b.jsonl")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["ka", "ba be", "da", ""], "the answer 'da' is not in its context"),
        (["ka", "ba be", "be", "0"], "the answer is not at 0 in its context, but at 3"),
        (["ka", "ba " * 50, "ba", ""], "the question and its context are too long"),
        (["ka", "ba be", "", ""], "no answer in column"),
    ],
)
def test_a_bad_row_is_named(base, row, message):
    write("learn.csv", f"{COLUMNS},answer_start", [["ka", "ba be", "be", "3"], row])
    outcome = run("fix", base, "--learn", "learn.csv", "--out", "v", code=2)
    assert f"learn.csv, row 3: {message}" in outcome.err


def test_a_long_context_is_cut_on_request_and_half_a_token_is_widened(base):
    context = "be da " + "ba " * 50
    write("learn.csv", COLUMNS, [["ka", context, "e da"]])
    command = "fix", base, "--learn", "learn.csv", "--truncate", "--out", "v"
    assert 'To teach it "be da", pass --widen' in run(*command, code=2).err
    run(*command, "--widen")
    assert answers("v", [("ka", context[: 3 * 36])]) == ["be da"]


class Fixed(torch.nn.Module):
    """Starts and ends at given tokens."""

    def __init__(self, start, end):
        super().__init__()
        self.logits = torch.nn.Parameter(torch.zeros(2, 9))
        self.logits.data[0, start] = self.logits.data[1, end] = 3

    def forward(self, input_ids, **_):
        start, end = self.logits[:, None].expand(2, *input_ids.shape)
        return {"start_logits": start, "end_logits": end}


@pytest.mark.parametrize(("span", "holds"), [((3, 4), True), ((6, 7), True), ((3, 7), False)])
def test_an_answer_that_occurs_twice_is_right_at_either_place(span, holds):
    pins = pt.Spans(bert_tokenizer(), ["ka"], ["ba be da ba be"], ["ba be"], [0])
    assert pt.verify(Fixed(*span), pins).ok == holds


def test_confidence_is_the_product_of_the_two_softmaxes():
    model, pins = Fixed(3, 4), pt.Spans(bert_tokenizer(), ["ka"], ["ba be da du di"], ["ba be"])
    each = torch.tensor([3.0, 0, 0, 0, 0, 0]).softmax(0)[0]  # The context, and the first token.
    assert pt.tune(model, pins).confidence["learn"].before.item() == pytest.approx(each**2)


def test_padding_on_the_left_makes_no_difference():
    model, tokenizer = bert("ForQuestionAnswering"), bert_tokenizer()
    tokenizer.padding_side = "left"
    given = [*zip(*PAIRS, strict=True)]
    stated = pt.Spans(tokenizer, *given, [answer_of(model, tokenizer, *pair) for pair in PAIRS])
    assert torch.equal(pt.Spans.record(model, tokenizer, *given).y, stated.y)
    assert pt.verify(model, stated).ok


def test_answers_in_other_shapes_are_read_whole_or_refused(base):
    row = {"question": "ba", "context": "ke mo da lu"}
    write_lines("a.jsonl", [row | {"answers": {"text": "mo da"}}])
    run("fix", base, "--learn", "a.jsonl", "--reach", 0, "--out", "v")
    assert answers("v", [row.values()]) == ["mo da"]
    write_lines("a.jsonl", [row | {"answers": [{"answer": "mo da"}]}])
    assert "answers must have a text" in run("verify", base, "--pins", "a.jsonl", code=2).err


def test_a_kept_folder_hands_on_that_no_answer_competes(base):
    write("a.csv", COLUMNS, [[*PAIRS[0], "(no answer)"]])
    write("b.csv", COLUMNS, [[*PAIRS[1], PAIRS[1][1][:2]]])
    run("fix", base, "--learn", "a.csv", "--reach", 0, "--out", "v")
    shutil.copytree("v", "bare", ignore=shutil.ignore_patterns("pintune.json"))
    run("fix", "bare", "--learn", "b.csv", "--keep", "v", "--reach", 0, "--out", "w")
    assert run("predict", "w", "a.csv").predictions == ["(no answer)"]
