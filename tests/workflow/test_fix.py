import json
import shutil
from pathlib import Path
from unittest.mock import ANY

import pytest
import torch
from safetensors.torch import load_file

from pintune._tune.holdout import wilson
from tests.kit import (
    LABELS,
    contents,
    copied,
    plain_labels,
    plain_logits,
    right,
    run,
    text_model,
    texts,
    write,
    wrong,
)

pytestmark = pytest.mark.usefixtures("here")

JSON_KEYS = {"ok", "status", "pins", "broken", "learned", "skipped", "holdout", "seconds"}


def holds(folder, rows):
    return right(folder, [text for text, _ in rows]) == list(rows)


def test_fixes_and_kept_rows_hold_in_plain_transformers(first):
    assert holds(first.folder, first.fixes + first.kept)


def test_json_counts_what_was_learned_skipped_and_pinned(first):
    outcome = first.outcome
    assert outcome.keys() >= JSON_KEYS
    assert (outcome["ok"], outcome["status"], outcome["broken"]) == (True, "solved", [])
    assert (outcome["learned"], outcome["skipped"], outcome["pins"]) == (4, 3, 34)
    assert [row["row"] for row in outcome["skipped_rows"]] == [32, 33, 34]


def test_held_out_figures_are_those_of_the_saved_model(first):
    now = plain_labels(first.folder, [text for text, _ in first.held_out])
    good = [label == wanted for label, (_, wanted) in zip(now, first.held_out, strict=True)]
    assert first.outcome["holdout"] == {
        "rows": 80,
        "before": 0.5,
        "after": pytest.approx(sum(good) / 80),
        "negative_flips": 40 - sum(good[:40]),
        "positive_flips": sum(good[40:]),
        "flip_interval": pytest.approx(list(wilson(40 - sum(good[:40]), 80))),
        "change_interval": ANY,
        "dropped": False,
        "unsure": ANY,
        "threshold": 0.9,
    }


def test_later_rounds_keep_earlier_pins_and_leave_their_input_alone(first):
    folder, rows, before = first.folder, first.fixes + first.kept, contents(first.folder)
    for number in (2, 3):
        fixes = wrong(folder, texts(3, 10 * number))
        run("fix", folder, "--learn", write("l.csv", "text,label", fixes), "--out", f"v{number}")
        folder, rows = f"v{number}", rows + fixes
    assert holds(folder, rows)
    assert run("verify", folder, "--json").json["pins"] == 40
    assert contents(first.folder) == before


def test_the_same_files_again_add_no_pin_and_change_no_weight(first):
    outcome = run("fix", first.folder, "--learn", first.learn, "--keep", first.learn, "--out", "v2")
    assert "All 34 pins hold" in outcome.out
    assert contents("v2")["model.safetensors"] == contents(first.folder)["model.safetensors"]


def test_a_fix_against_an_earlier_pin_names_both_rows_and_replace(first):
    learn = write("late.csv", "text,label", wrong(first.folder, [first.kept[2][0].upper()]))
    outcome = run("fix", first.folder, "--learn", learn, "--out", "v2", "--json", code=1)
    for part in ("late.csv, row 2", "keep.csv, row 4", "round 1", "--replace"):
        assert part in outcome.err
    assert outcome.json.keys() >= JSON_KEYS
    assert (outcome.json["status"], len(outcome.json["broken"])) == ("conflict", 2)
    assert [path.name for path in Path().iterdir()] == ["late.csv"]


def test_replace_overrules_a_pin_for_good(first):
    rows = wrong(first.folder, [first.kept[2][0]])
    learn = write("late.csv", "text,label", rows)
    outcome = run("fix", first.folder, "--learn", learn, "--replace", "--out", "v2", "--json").json
    assert (outcome["replaced"], outcome["pins"]) == (1, 34)
    # The old regression file still has the old answer, which is now a row that is wrong.
    again = run("fix", "v2", "--learn", first.learn, "--keep", first.keep, "--out", "v3", "--json")
    assert 4 in [row["row"] for row in again.json["skipped_rows"]]
    assert holds("v3", rows)


def test_two_fixes_that_disagree_are_refused_even_with_replace(base):
    learn = write("l.csv", "text,label", [("ba be", 0), ("do du", 0), ("ba be", 1)])
    message = run("fix", base, "--learn", learn, "--replace", "--out", "v", code=1).err
    assert "l.csv, row 2" in message
    assert "l.csv, row 4" in message
    assert "--replace" not in message


def test_keep_without_labels_pins_todays_answers_and_a_fix_wins_over_them(base):
    inputs = texts(20, 6)
    fixes, others = wrong(base, inputs[:2]), right(base, inputs[2:])
    learn, keep = write("l.csv", "text,label", fixes), write("k.csv", "text", zip(inputs))
    outcome = run("fix", base, "--learn", learn, "--keep", keep, "--out", "v1", "--json")
    assert (outcome.json["replaced"], outcome.json["pins"]) == (2, 20)
    assert "answers today" in outcome.err
    assert holds("v1", fixes + others)
    later = wrong("v1", inputs[5:6])
    run("fix", "v1", "--learn", write("m.csv", "text,label", later), "--out", "v2")
    assert holds("v2", later)


def test_no_solution_exits_with_1_and_names_rows(base):
    inputs = texts(6, 7)
    learn = write("l.csv", "text,label", wrong(base, inputs[:3]) + right(base, inputs[3:]))
    flags = ["--params", "classifier.bias", "--out", "v", "--json"]
    keep = write("k.csv", "text", zip(texts(60, 8)))
    outcome = run("fix", base, "--learn", learn, "--keep", keep, *flags, code=1)
    assert "l.csv, row" in outcome.err
    assert outcome.json["broken"]
    assert not Path("v").exists()


def test_params_limits_what_changes(base, first):
    run("fix", base, "--learn", first.learn, "--params", "*.layer.1.output.dense.*", "--out", "v")
    old, new = load_file(base / "model.safetensors"), load_file("v/model.safetensors")
    changed = {name.rpartition(".")[0] for name in old if not torch.equal(old[name], new[name])}
    assert changed == {"bert.encoder.layer.1.output.dense"}


def test_headroom_sets_the_margin_of_the_fixes(base, first):
    run("fix", base, "--learn", first.learn, "--headroom", 3, "--out", "v")
    logits = plain_logits("v", [text for text, _ in first.fixes])
    assert (logits[:, 0] - logits[:, 1]).abs().min() > 1.5


def test_pairs_use_named_columns_and_the_folder_remembers_them(base):
    pairs = list(zip(texts(4, 8), texts(4, 9), strict=True))
    rows = wrong(base, pairs)
    learn = write("l.csv", "q,a,verdict", [(*pair, label) for pair, label in rows])
    columns = ["--text-column", "q", "--pair-column", "a", "--label-column", "verdict"]
    run("fix", base, "--learn", learn, *columns, "--out", "v1")
    assert holds("v1", rows)
    assert run("predict", "v1", learn).predictions == [label for _, label in rows]
    assert "All 4 pins" in run("fix", "v1", "--learn", learn, "--out", "v2").out
    assert 'no column "a"' in run("predict", "v2", write("q.csv", "q", [["ba"]]), code=2).err


def test_a_new_label_grows_the_head_and_undo_shrinks_it(first):
    rows = [(text, "Neutral") for text in texts(3, 11)]
    outcome = run("fix", first.folder, "--learn", write("n.csv", "text,label", rows), "--out", "v2")
    assert '1 new label: "Neutral"' in outcome.err
    assert holds("v2", rows + first.fixes + first.kept)
    assert json.loads(Path("v2/config.json").read_text())["label2id"]["Neutral"] == 2
    run("undo", "v2", "--out", "back")
    for name in ("model.safetensors", "pintune.json"):
        assert contents("back")[name] == contents(first.folder)[name]


def test_a_doubtful_label_needs_new_label(base):
    learn = write("l.csv", "text,label", [("ba be", "positive"), ("do du", "spam")])
    message = run("fix", base, "--learn", learn, "--out", "v", code=2).err
    assert 'l.csv, row 3: unknown label "spam"' in message
    assert "--new-label spam" in message
    run("fix", base, "--learn", learn, "--new-label", "spam", "--out", "v")
    assert plain_labels("v", ["do du"]) == ["spam"]


def test_learning_a_folder_repairs_a_retrained_model_with_its_labels_in_another_order(first):
    other = text_model(Path("retrained"), labels=("POSITIVE", "NEGATIVE"), seed=5)
    run("verify", other, "--pins", first.folder, code=1)
    assert "All 34 pins" in run("fix", other, "--learn", first.folder, "--out", "v").out
    assert holds("v", [(text, label.upper()) for text, label in first.fixes + first.kept])
    run("verify", "v", "--pins", first.folder)


def test_pins_that_the_folder_itself_breaks_are_mended_and_not_dropped(base, first):
    copied(first.folder, "copy")
    shutil.copy(base / "model.safetensors", "copy")
    learn = write("l.csv", "text,label", wrong(base, texts(1, 12)))
    outcome = run("fix", "copy", "--learn", learn, "--out", "v", "--json")
    assert "had broken 4 pins" in outcome.err
    assert (outcome.json["pins"], outcome.json["skipped"]) == (35, 0)
    assert holds("v", first.fixes + first.kept)


def test_no_pins_leaves_the_users_data_out(base, first):
    run("fix", base, "--learn", first.learn, "--no-pins", "--out", "v")
    assert contents("v").keys() == contents(base).keys()
    assert holds("v", first.fixes)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_stays_half_precision(dtype):
    model = text_model(Path("half"), dtype=dtype)
    rows = wrong(model, texts(3, 13))
    run("fix", model, "--learn", write("l.csv", "text,label", rows), "--out", "v")
    assert {weight.dtype for weight in load_file("v/model.safetensors").values()} == {dtype}
    assert holds("v", rows)


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("fnet", {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}),
        ("gpt2", {"n_embd": 32, "n_head": 2, "n_layer": 2}),
    ],
)
def test_pins_hold_on_a_text_alone_in_models_that_feel_padding_or_read_the_last_token(kind, sizes):
    import transformers

    model = text_model(Path("m"))
    settings = {"vocab_size": 60, "pad_token_id": 0, "initializer_range": 0.2, **sizes}
    config = transformers.AutoConfig.for_model(kind, id2label=dict(enumerate(LABELS)), **settings)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(model)
    fixes, kept = wrong(model, texts(6, 17)), right(model, texts(20, 18))
    learn, keep = write("l.csv", "text,label", fixes), write("k.csv", "text,label", kept)
    assert (
        run("fix", model, "--learn", learn, "--keep", keep, "--out", "v", "--json").json["pins"]
        == 26
    )
    assert holds("v", fixes + kept)


def test_a_single_logit_takes_labels_0_and_1():
    model, inputs = text_model(Path("m"), labels=("LABEL_0",)), texts(4, 14)
    learn = write("l.csv", "text,label", zip(inputs, [0, 1, 0, 1], strict=True))
    run("fix", model, "--learn", learn, "--out", "v")
    assert (plain_logits("v", inputs)[:, 0] > 0).tolist() == [False, True, False, True]


def test_a_multi_label_model_takes_lists_of_labels():
    settings = {"labels": ("a", "b", "c"), "problem_type": "multi_label_classification"}
    model, inputs = text_model(Path("m"), **settings), texts(3, 15)
    learn = write("l.csv", "text,label", zip(inputs, ["C|a", '["b"]', "[]"], strict=True))
    run("fix", model, "--learn", learn, "--out", "v")
    assert (plain_logits("v", inputs) > 0).int().tolist() == [[1, 0, 1], [0, 1, 0], [0, 0, 0]]
    assert run("predict", "v", learn).predictions == ["a|c", "b", "[]"]


def test_a_text_regressor_lands_within_the_tolerance():
    model, inputs = text_model(Path("m"), labels=("x",), problem_type="regression"), texts(2, 16)
    learn = write("l.csv", "text,label", zip(inputs, [1.5, -2], strict=True))
    run("fix", model, "--learn", learn, "--tolerance", 0.02, "--out", "v")
    assert plain_logits("v", inputs)[:, 0].tolist() == pytest.approx([1.5, -2], abs=0.02)


def test_keep_takes_a_folder_and_skips_the_pins_that_do_not_hold_here(base, first):
    learn = write("l.csv", "text,label", wrong(base, texts(2, 19)))
    outcome = run("fix", base, "--learn", learn, "--keep", first.folder, "--out", "v", "--json")
    assert (outcome.json["pins"], outcome.json["skipped"]) == (32, 4)
    assert holds("v", first.kept)


def test_a_fix_that_took_descent_says_so_here_and_in_the_report(base, first, monkeypatch):
    monkeypatch.setattr("pintune._solver.step.MOST_DAMPING", 0)
    outcome = run("fix", base, "--learn", first.learn, "--reach", 0, "--out", "v1")
    for text in (outcome.err, Path("v1.pintune", "report.html").read_text("utf-8")):
        assert "may change much else" in text
