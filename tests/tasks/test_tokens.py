import json
from pathlib import Path

import pytest
import transformers

from tests.kit import WORDS, contents, run, texts, write
from tests.tasks.tiny import SIZES, TAGS, saved, tagger, tags_of, write_lines

pytestmark = pytest.mark.usefixtures("here")
SENTENCES = [f"{text} kalu mo" for text in texts(12, 1)]  # One word has two pieces.


def other(tag):
    return TAGS[TAGS.index(tag) - 1]


def rows(sentences, tags):
    return [{"tokens": s.split(), "tags": t} for s, t in zip(sentences, tags, strict=True)]


@pytest.fixture
def before():
    return tags_of(tagger("base"), SENTENCES)


def test_fixes_and_pins_hold_in_a_pipeline_through_every_command(before):
    wanted = [[other(tags[0]), *tags[1:-2], other(tags[-2]), tags[-1]] for tags in before[:2]]
    write_lines("learn.jsonl", rows(SENTENCES[:2], wanted))
    write("keep.csv", "tokens", [[text] for text in SENTENCES[2:8]])
    write_lines("held.jsonl", rows(SENTENCES[8:], before[8:]))
    files = "--learn", "learn.jsonl", "--keep", "keep.csv", "--holdout", "held.jsonl"
    found = run("fix", "base", *files, "--confidence", 0.6, "--out", "v1", "--json").json
    assert tags_of("v1", SENTENCES[:8]) == wanted + before[2:8]
    assert found["f1"]["before"] == 100
    said = run("predict", "v1", "learn.jsonl", "--scores")
    assert said.predictions == [" ".join(tags) for tags in wanted]
    assert all(float(row["score"]) >= 0.6 for row in said.rows)
    assert len(run("verify", "base", "--pins", "v1", "--json", code=1).json["broken"]) == 2
    assert "<mark>" in Path("v1.pintune/report.html").read_text()
    assert json.loads(Path("v1.pintune/ledger.json").read_text())["version"] == 5
    run("undo", "v1", "--out", "back")
    for name in ("model.safetensors", "tokenizer.json"):
        assert contents("back")[name] == contents("base")[name]


@pytest.mark.parametrize("unsaid", ["_", None, -100])
def test_a_fix_may_state_one_word_and_the_others_stay_over_rounds(before, unsaid):
    wanted, source = before[0], "base"
    for word in (1, 3):
        wanted[word] = other(wanted[word])
        tags = [tag if i == word else unsaid for i, tag in enumerate(wanted)]
        write_lines("learn.jsonl", rows(SENTENCES[:1], [tags]))
        found = run(
            "fix", source, "--learn", "learn.jsonl", "--out", source := f"v{word}", "--json"
        )
        assert found.json["skipped"] == 0
        assert tags_of(source, SENTENCES[:1]) == [wanted]


@pytest.mark.parametrize(
    "text",
    [
        "ba\tB-PER\nbe\tO\n\nda\tO\n",
        "\ufeff-DOCSTART- -X- O\r\n\r\nba NN b-per\r\nbe VB O\r\n\r\n\r\nda NN O",
        "# id = 1\nba\tB-PER\nbe\tO\n\t\nda\tO\n\n",
    ],
)
def test_conll_files_read_alike(before, text):
    Path("a.conll").write_bytes(text.encode())
    run("fix", "base", "--learn", "a.conll", "--reach", 0, "--out", "v1")
    assert tags_of("v1", ["ba be", "da"]) == [["B-PER", "O"], ["O"]]


@pytest.mark.parametrize(
    ("tokens", "tags", "message"),
    [
        ("ba be", "O", "1 tag for 2 words"),
        ("ba be", "O B-ORG", 'unknown label "B-ORG"'),
        ("ba " * 50, "O " * 50, "the text is too long"),
        ("ba \u200b", "O B-PER", "the model has no token for the word"),
        ("['ba', 'be']", "O O", "tokens is a list as Python prints it"),
        ("ba be", "_ _", "no answer"),
    ],
)
def test_a_bad_row_is_named(before, tokens, tags, message):
    write("learn.csv", "tokens,tags", [["da", "O"], [tokens, tags]])
    outcome = run("fix", "base", "--learn", "learn.csv", "--out", "v1", code=2)
    assert f"learn.csv, row 3: {message}" in outcome.err
    assert not Path("v1").exists()


def test_a_servers_tags_are_held_to_the_pins(before):
    write("learn.csv", "tokens,tags", [["ba be", "B-PER I-PER"]])
    run("fix", "base", "--learn", "learn.csv", "--out", "v1")
    (pin,) = run("pins", "v1").rows
    for tags, code in [("B-PER I-PER", 0), ("B-PER O", 1), ("B-PER", 1), ("B-PER _", 1)]:
        write("said.csv", "pin_id,prediction", [[pin["pin_id"], tags]])
        run("verify", "--predictions", "said.csv", "--pins", "v1", code=code)


def split_tagger(family):
    """Its tokenizer gives "Örebro" or "ke-mo" pieces that a pipeline takes for several words."""
    if family == "Bert":
        vocab = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, "-"]
        tokenizer = transformers.BertTokenizer(vocab={w: i for i, w in enumerate(vocab)})
    else:
        vocab = [(word, 0.0) for word in ("<s>", "<pad>", "</s>", "<unk>", "<mask>", "Öre", "bro")]
        vocab += [("▁", -3.0), *((f"▁{word}", -1.0) for word in WORDS)]
        tokenizer = transformers.XLMRobertaTokenizer(vocab=vocab)
    sizes = SIZES | {"vocab_size": len(vocab), "num_hidden_layers": 2, "initializer_range": 0.2}
    config = getattr(transformers, f"{family}Config")(id2label=dict(enumerate(TAGS)), **sizes)
    model = getattr(transformers, f"{family}ForTokenClassification")(config)
    return saved("base", model, tokenizer)


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
@pytest.mark.parametrize(("family", "name"), [("Bert", "ke-mo"), ("XLMRoberta", "Örebro")])
def test_a_pipeline_finds_the_whole_of_a_fixed_name(family, name):
    texts = {f"ba {name} da": "LOC", f"fi {name} lu": "PER"}
    write("learn.csv", "tokens,tags", [[text, f"O B-{kind} O"] for text, kind in texts.items()])
    run("fix", split_tagger(family), "--learn", "learn.csv", "--reach", 0, "--out", "v")
    find = transformers.pipeline("ner", "v", aggregation_strategy="first", device="cpu")
    for text, kind in texts.items():
        found = [(e["entity_group"], text[e["start"] : e["end"]].strip()) for e in find(text)]
        assert found == [(kind, name)]
    assert len(run("verify", "base", "--pins", "v", "--json", code=1).json["broken"]) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ba ke da fi\nlu ro mo pa\n", "its lines don't end in tags"),
        ("1\tba\tO\n2\tke\tB-PER\n", "the first column counts the words"),
    ],
)
def test_another_layout_is_not_taken_for_conll(text, message):
    Path("a.txt").write_text(text)
    assert message in run("predict", tagger("base"), "a.txt", code=2).err
