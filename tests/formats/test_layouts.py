"""Files as labelling and fine-tuning tools write them mean what they mean to those tools."""

import json
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.kit import run, text_model, write
from tests.tasks.test_chats import chat_model, turns
from tests.tasks.tiny import TAGS, saved, tagger, translator, write_lines

pytestmark = pytest.mark.usefixtures("here")
NLI = ("contradiction", "neutral", "entailment")
BILOU = ("O", *(f"{prefix}-{name}" for name in ("PER", "LOC") for prefix in "BILU"))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    home, several = tmp_path_factory.mktemp("models"), "multi_label_classification"
    return {
        "text": text_model(home / "text", ("neg", "pos")),
        "long names": text_model(home / "long", ("NEGATIVE", "POSITIVE")),
        "unnamed": text_model(home / "unnamed", ("LABEL_0", "LABEL_1")),
        "nli": text_model(home / "nli", NLI),
        "tags": text_model(home / "tags", ("a", "b", "C#"), problem_type=several),
        "chat": saved(home / "chat", *chat_model()),
        "t5": saved(home / "t5", *translator()),
        "iob": tagger(home / "iob"),
        "bilou": tagger(home / "bilou", BILOU),
    }


def read(model, file, *flags):
    """The inputs and the answers that a fix would get."""
    from pintune._cli.flags import keywords
    from pintune._cli.main import build_parser
    from pintune._workflow.call import READ_OPTIONS, calling
    from pintune._workflow.fix_data import read_data
    from pintune._workflow.model import Model

    args = build_parser().parse_args(["fix", "m", "--learn", "l", "--out", "o", *flags])
    options = {key: value for key, value in keywords(args).items() if key in READ_OPTIONS}
    with calling("cpu", options) as call:
        sources = {"learn": [str(file)], "keep": [], "holdout": [], "reviewed": []}
        data = read_data(Model.open(str(model), call), sources, ())
    assert not data.new_labels
    return [(*pin.sample.texts, str(pin.answer)) for pin in data.learn]


def lines(*records):
    return write_lines("f.jsonl", records)


def parquet(columns, features):
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(columns).replace_schema_metadata(about), "f.parquet")
    return "f.parquet"


def classes(*names):
    return {"names": names, "_type": "ClassLabel"}


def test_class_numbers_are_read_by_the_files_own_names(models):
    file = parquet({"text": ["ba", "ke"], "label": [0, 2]}, {"label": classes(*NLI[::-1])})
    assert read(models["nli"], file) == [("ba", "entailment"), ("ke", "contradiction")]
    assert read(models["nli"], file, "--verbatim")[0] == ("ba", "contradiction")
    file = write("f.csv", "text,label,label_text", [("ba", 0, "pos"), ("ke", 1, "neg")])
    assert read(models["text"], file) == [("ba", "pos"), ("ke", "neg")]
    tags = {"ner_tags": {"feature": classes(*TAGS[::-1]), "_type": "List"}}
    file = parquet({"tokens": [["ba", "ke"]], "ner_tags": [[4, 1]]}, tags)
    assert read(models["iob"], file) == [("ba ke", "O B-LOC")]


def test_a_files_names_that_the_model_lacks_count_only_if_they_cant_mislead(models):
    file = parquet({"text": ["ba"], "label": [1]}, {"label": classes("neg", "pos")})
    assert read(models["long names"], file) == [("ba", "POSITIVE")]
    assert read(models["unnamed"], file) == [("ba", "LABEL_1")]
    file = parquet({"text": ["ba"], "label": [1]}, {"label": classes("pos", "neg")})
    with pytest.raises(ValueError, match='names its classes "pos", "neg"'):
        read(models["long names"], file)


@pytest.mark.parametrize("answer", ["reject", "ignore"])
def test_prodigys_rejected_rows_are_left_out_but_predicted(models, answer, notes):
    file = lines(
        {"text": "ba", "label": "pos", "answer": answer},
        {"text": "ke", "label": "pos", "answer": "accept"},
    )
    assert read(models["text"], file) == [("ke", "pos")]
    assert "left out 1 of 2 rows" in " ".join(notes)
    assert len(run("predict", models["text"], file).rows) == 2
    with pytest.raises(ValueError, match="marks every row"):
        read(models["text"], lines({"text": "ba", "label": "pos", "answer": answer}))


def test_thumbs_down_and_weightless_turns_are_left_out(models):
    rows = [{"prompt": "Oslo", "completion": f" {c}", "label": c == "b"} for c in "ab"]
    assert read(models["chat"], lines(*rows)) == [("Oslo", " b")]
    chats = [turns("Oslo", c, roles=("user", "assistant")) for c in "ab"]
    chats[0][1]["weight"], chats[1][1]["weight"] = 0, 1
    assert read(models["chat"], lines(*({"messages": c} for c in chats))) == [("user: Oslo", "b")]


def test_a_classifiers_old_label_is_no_thumb(models):
    file = write("f.csv", "text,label,right,correct", [("ba", 0, 1, False), ("ke", 1, 0, False)])
    assert read(models["text"], file, "--label-column", "right") == [("ba", "pos"), ("ke", "neg")]


@pytest.mark.parametrize(
    ("column", "value"), [("Feedback", "thumbs_down"), ("status", "Rejected"), ("weight", 0)]
)
def test_a_doubtful_mark_is_refused_until_it_is_ignored(models, column, value):
    file = lines({"text": "ba", "label": "pos", column: value})
    with pytest.raises(ValueError, match=f'row 1: column "{column}".*ignore='):
        read(models["text"], file)
    assert read(models["text"], file, "--ignore", column) == [("ba", "pos")]


@pytest.mark.parametrize("model", ["chat", "t5"])
def test_alpacas_input_is_not_dropped(models, model):
    flags = "--text-column", "instruction", "--label-column", "output"
    rows = [{"instruction": "ba", "input": text, "output": " ke"} for text in ("", "lo")]
    with pytest.raises(ValueError, match='row 2: column "input" holds a part of the input'):
        read(models[model], lines(*rows), *flags)
    assert len(read(models[model], lines(rows[0]), *flags)) == 1


def test_the_other_half_of_a_pair_is_not_dropped(models):
    file = write("f.csv", "premise,hypothesis,label", [("ba", "ke", "neutral")])
    with pytest.raises(ValueError, match=r'"hypothesis".*pair_column='):
        read(models["nli"], file, "--text-column", "premise")


def test_a_system_prompt_reaches_the_template_or_is_refused(models):
    said = [{"from": "human", "value": "Oslo"}, {"from": "gpt", "value": "b"}]
    wanted = [("system: Lima", "user: Oslo", "b")]
    assert read(models["chat"], lines({"conversations": said, "system": "Lima"})) == wanted
    file = lines({"prompt": "Oslo", "completion": "b", "system": "Lima"})
    assert read(models["chat"], file, "--chat") == wanted
    for model in ("chat", "t5"):
        with pytest.raises(ValueError, match="system"):
            read(models[model], file)


def test_a_column_that_is_left_out_is_named(models, notes):
    read(models["text"], write("f.csv", "id,text,label,note", [(1, "ba", "pos", "x")]))
    assert 'left out "id", "note"' in " ".join(notes)


@pytest.mark.parametrize(
    "record",
    [
        {"label": ["pos"]},
        {"label": {"choices": ["pos"]}},
        {"label": '{"choices": ["pos"]}'},
        {"accept": ["pos"], "answer": "accept"},
    ],
)
def test_a_list_of_one_choice_is_a_label(models, record):
    assert read(models["text"], lines({"text": "ba", **record})) == [("ba", "pos")]


def test_several_choices_are_for_a_multi_label_model(models):
    cells = ["a#b", "C#", '{"choices": ["b", "C#"]}', "[]"]
    file = write("f.csv", "text,label", [("ba", cell) for cell in cells])
    assert [row[1] for row in read(models["tags"], file)] == ["a|b", "C#", "b|C#", "(none)"]
    for cell in ("neg#pos", '["neg", "pos"]'):
        with pytest.raises(ValueError, match="one label"):
            read(models["text"], write("f.csv", "text,label", [("ba", cell), ("ke", cell)]))


@pytest.mark.parametrize(
    "record",
    [
        {"label": [[0, 5, "PER"]]},
        {"entities": [{"start_offset": 0, "end_offset": 5, "label": "PER"}]},
        {"label": [{"start": 0, "end": 5, "labels": ["PER"]}]},
        {"tokens": [{"text": "ba"}], "spans": [{"start": 0, "end": 5, "label": "PER"}]},
    ],
)
def test_entities_by_their_characters_keep_their_text(models, record):
    file = lines({"text": "ba ke, lo", **record})
    assert read(models["iob"], file) == [("ba ke, lo", "B-PER I-PER O O")]
    assert read(models["bilou"], file) == [("ba ke, lo", "B-PER L-PER O O")]


@pytest.mark.parametrize(
    ("spans", "cause"),
    [([[0, 4]], "inside a word"), ([[0, 50]], "not in the text"), ([[0, 5], [3, 5]], "overlaps")],
)
def test_a_span_that_is_no_run_of_words_is_refused(models, spans, cause):
    with pytest.raises(ValueError, match=f"row 1: .*{cause}"):
        read(models["iob"], lines({"text": "ba ke lo", "label": [[*s, "PER"] for s in spans]}))


@pytest.mark.parametrize("ids", [(0, 0, 0, 1, 1), ("S: 1", "", "", "S: 2", "")])
def test_a_word_a_row_makes_sentences(models, ids):
    words, tags = ["ba", "ke", "lo", "mi", "nu"], ["B-PER", "I-PER", "O", "O", "B-LOC"]
    file = write("f.csv", "sentence_id,words,labels", zip(ids, words, tags, strict=True))
    assert read(models["iob"], file) == [("ba ke lo", "B-PER I-PER O"), ("mi nu", "O B-LOC")]


def test_tags_are_put_into_the_models_scheme(models):
    iob, bilou, bioes = "B-PER I-PER O B-LOC", "B-PER L-PER O U-LOC", "B-PER E-PER O S-LOC"
    for given in (iob, bilou, bioes):
        file = write("f.csv", "tokens,tags", [("ba ke lo mi", given)])
        assert [read(models[name], file)[0][1] for name in ("iob", "bilou")] == [iob, bilou]


def test_iob1_is_refused_for_a_model_that_starts_with_b():
    import transformers

    model = transformers.AutoModelForTokenClassification.from_pretrained(tagger("m"))
    model.classifier.bias.data[TAGS.index("B-PER")] = 100
    model.save_pretrained("m")
    file = write("f.csv", "tokens,tags", [("ba ke lo", "I-PER O I-LOC")])
    with pytest.raises(ValueError, match="IOB1"):
        read("m", file)
    assert read("m", file, "--verbatim")[0][1] == "I-PER O I-LOC"


def test_excels_escapes_are_undone_once(models):
    book = openpyxl.Workbook()
    for row in [("text", "label"), ("FIRST", "pos"), ("SECOND", "neg")]:
        book.active.append(row)
    book.save("plain.xlsx")
    with zipfile.ZipFile("plain.xlsx") as old, zipfile.ZipFile("f.xlsx", "w") as new:
        for name in old.namelist():
            data = old.read(name).replace(b"FIRST", b"ba_x000D_\nke")
            new.writestr(name, data.replace(b"SECOND", b"ba_x005F_x000D_"))
    assert read(models["text"], "f.xlsx") == [("ba\r\nke", "pos"), ("ba_x000D_", "neg")]


def test_predict_keeps_every_column_of_the_users(models):
    file = write("f.csv", "text,Score,Prediction", [("ba", 7, "mine")])
    Path("once.csv").write_text(run("predict", models["text"], file, "--scores").out)
    (row,) = run("predict", models["text"], "once.csv", "--scores").rows
    assert (row["Score"], row["Prediction"]) == ("7", "mine")
    assert (row["old_prediction"], row["old_score"]) == (row["prediction"], row["score"])


def test_a_share_of_a_thing_is_not_taken_for_it(garden):
    file = write("f.csv", "height,water %,soil", [(900, 3, "clay")])
    assert 'no column "water"' in run("predict", garden, file, code=2).err


def test_a_correction_beside_a_chat_log_is_the_answer(models):
    log = turns("Oslo", "Peru", roles=("user", "assistant"))
    file = lines({"messages": log, "completion": "Lima"})
    assert read(models["chat"], file, "--label-column", "completion") == [("user: Oslo", "Lima")]
    assert read(models["chat"], file, "--label-column", "messages") == [("user: Oslo", "Peru")]
    with pytest.raises(ValueError, match="has another"):
        read(models["chat"], file)


@pytest.mark.parametrize(
    "mark",
    [{"label": "rejected"}, {"rating": 0}, {"liked": False}, {"feedback": {"kind": "thumbs_down"}}],
)
def test_any_thumb_beside_a_completion_is_doubted(models, mark):
    with pytest.raises(ValueError, match="not to be learnt"):
        read(models["chat"], lines({"prompt": "Oslo", "completion": " a", **mark}))


def test_numbers_as_class_names_are_names_too(tmp_path):
    model = text_model(tmp_path / "stars", "12345")
    file = parquet({"text": ["ba", "ke"], "label": [1, 4]}, {"label": classes(*"12345")})
    assert read(model, file) == [("ba", "2"), ("ke", "5")]


def test_prodigys_choice_wins_over_its_heading_and_its_spans_have_their_own_answers(models):
    file = lines({"text": "ba", "label": "neg", "accept": ["pos"], "answer": "accept"})
    assert read(models["text"], file) == [("ba", "pos")]
    spans = [{"start": 1, "end": 3, "label": "PER"}, {"start": 5, "end": 7, "label": "LOC"}]
    spans[1]["answer"], rest = "reject", {"tokens": [{"text": "ba"}], "answer": "accept"}
    file = lines({"text": "¿ba! ke", "spans": spans, **rest}, {"text": "lo mi", **rest})
    assert read(models["iob"], file) == [("¿ba! ke", "O B-PER O _"), ("lo mi", "O O")]


def test_words_in_rows_need_ends_of_sentences_and_are_predicted_row_by_row(models):
    Path("f.tsv").write_text("token\ttag\tpos\nba\tB-PER\ta\nke\tI-PER\tb\n\nlo\tO\tc\n")
    assert read(models["iob"], "f.tsv") == [("ba ke", "B-PER I-PER"), ("lo", "O")]
    rows = run("predict", models["iob"], "f.tsv", "--scores").rows
    assert [(row["pos"], row["prediction"] in TAGS) for row in rows] == [(c, True) for c in "abc"]
    Path("f.tsv").write_text(Path("f.tsv").read_text().replace("\n\n", "\n"))
    with pytest.raises(ValueError, match="one word in each row"):
        read(models["iob"], "f.tsv")


def test_spans_are_passed_on_by_predict_and_forgotten_by_their_text(models):
    Path("f.json").write_text(json.dumps([["ba ke, lo", {"entities": [[0, 2, "PER"]]}]]))
    (row,) = run("predict", models["iob"], "f.json").rows
    assert (row["text"], json.loads(row["entities"])) == ("ba ke, lo", [[0, 2, "PER"]])
    run("fix", models["iob"], "--learn", "f.json", "--out", "v")
    run("unpin", "v", write("u.csv", "text", [["ba ke, lo"]]), "--forget", "--out", "w")
    assert not Path("w.pintune/pins.jsonl").read_text()
