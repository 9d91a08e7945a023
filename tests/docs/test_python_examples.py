"""Every example of Python in the docs runs, given the names that its page leaves to the reader."""

import copy
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

import pintune as pt
from tests.kit import contents, texts, wrong
from tests.language import tiny as language
from tests.protect.kit import blobs, right, scene
from tests.tasks import tiny as tasks
from tests.tasks.test_chats import CALL, TOOLS, asked, chat_model
from tests.zoo import mlp

pytestmark = pytest.mark.usefixtures("here")
ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# By page. Those of control.md run in tests/control, and that of tables.md in tests/runtimes.
# The second of control-examples.md only converts a data set, with a package that no test needs.
# Its last takes a while, and tests/regions has a smaller one.
EXAMPLES = {"README": 1, "python": 1, "pin-kinds": 1, "serving": 1, "sklearn": 2, "protect": 5}
EXAMPLES |= {"scale": 2, "tasks": 4, "language-models": 1, "control": 4, "control-examples": 3}
EXAMPLES |= {
    "index": 1,
    "tutorial": 8,
    "harm": 2,
    "traffic": 3,
    "rounds": 5,
    "files": 1,
    "api-workflow": 1,
    "tables": 1,
    "regions": 1,
}


def examples(name):
    page = next(page for page in PAGES if page.stem == name)
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)


def run(page, number, **names):
    names |= {"pt": pt}
    exec(examples(page)[number], names)
    return names


@pytest.fixture
def group():
    torch.distributed.init_process_group("gloo", f"file://{Path.cwd()}/store", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_no_example_is_overlooked():
    assert {page.stem: len(own) for page in PAGES if (own := examples(page.stem))} == EXAMPLES


@pytest.mark.parametrize("page", ["python", "pin-kinds"])
def test_the_first_example(page, capsys):
    run(page, 0)
    assert "solved" in capsys.readouterr().out


def whole(page, **names):
    for number in range(EXAMPLES[page]):
        names = run(page, number, **names)
    return names


def test_the_readme_in_under_ten_lines(reviews):
    whole("README")
    assert len([*filter(None, examples("README")[0].splitlines())]) < 10
    assert contents("restored")["model.safetensors"] == contents(reviews)["model.safetensors"]


def test_the_tutorial(reviews):
    assert "Round 2" in pt.log(whole("tutorial")["again"].out).summary()


def test_a_log(reviews):
    names = {own.stem: pd.read_csv(own) for own in Path("examples/reviews").iterdir()}
    names = run("traffic", 1, **run("traffic", 0, model=reviews, pd=pd, **names))
    assert names["again"].reviewed.mended == 3
    model, keep, (x, y) = scene()
    given = {"learn": pt.Labels(x[:2], y[:2]), "keep": keep, "x_log": blobs([0, 1, 2], 300)[0]}
    names = run("traffic", 2, model=model, first_model=copy.deepcopy(model), **given)
    assert names["result"].traffic.since_first.rows == 300


@pytest.mark.parametrize("page", ["harm", "rounds", "files", "api-workflow", "index"])
def test_a_guide_on_folders(page, reviews):
    files = {own.stem: shutil.copy(own, ".") for own in Path("examples/reviews").iterdir()}
    frames = {name: pd.read_csv(file) for name, file in files.items()}
    more = pd.DataFrame(wrong(reviews, texts(1, 9)), columns=["text", "label"])
    names = whole(page, model=shutil.copytree(reviews, "my-model"), more_mistakes=more, **frames)
    assert names["pt"].verify("v2" if page == "rounds" else "fixed").ok


def test_serving():
    run("serving", 0)
    assert Path("model.onnx").is_file()


def test_scikit_learn():
    names = run("sklearn", 0)
    x, y = names["X"][:200], names["y"][:200]
    pipeline = make_pipeline(StandardScaler(), type(names["model"])(steps=50, random_state=0))
    run("sklearn", 1, pipeline=pipeline.fit(x[y < 2], y[y < 2]), X_new=x[y == 2], y_new=y[y == 2])
    assert (pipeline.predict(x[y < 3]) == y[y < 3]).mean() > 0.9


def test_a_loop_under_protect_and_its_sequels(group):
    model, keep, (x, y) = scene()
    old = dict(zip(("x_old", "y_old"), blobs([0, 1, 2], 600), strict=True))
    batches = zip(x.split(30), y.split(30), strict=True)
    assert run("protect", 0, model=model, batches=batches, **old)["guard"].result.ok
    keep = keep[right(model, keep.x, keep.y)]
    names = {"model": model, "keep": keep, "path": "guard.safetensors"}
    assert run("protect", 1, **names, DistributedDataParallel=DistributedDataParallel)[
        "guard"
    ].result.ok
    with pytest.raises(KeyError), pt.protect(model, keep) as guard:  # noqa: PT012
        model[0].weight.data.neg_()
        guard.save(names["path"])
        raise KeyError
    run("protect", 2, model=model, guard=guard)
    assert right(model, keep.x, keep.y).all()
    model.load_state_dict(guard.result.candidate)
    assert run("protect", 3, **names)["guard"].result.kept == len(keep)


def test_the_trainer():
    model, tokenizer, old = (
        tasks.bert("ForSequenceClassification"),
        tasks.bert_tokenizer(),
        texts(8, 0),
    )
    keep = pt.Labels.record(model, tokenizer(old, padding=True, return_tensors="pt"))
    data = [{"input_ids": x, "labels": 1} for x in torch.randint(5, 100, (16, 6))]
    args = transformers.TrainingArguments("runs", use_cpu=True, max_steps=4, save_strategy="no")
    given = {"old_texts": old, "old_labels": keep.y, "Trainer": transformers.Trainer}
    run("protect", 4, model=model, tokenizer=tokenizer, data=data, args=args, **given)
    assert pt.verify(type(model).from_pretrained("tuned"), keep).ok


def test_scale(group):
    model, x = mlp(4, 32, 3), torch.randn(40, 4)
    y = model(x).argmax(1)
    np.save("x.npy", x)
    sets = {"pairs": TensorDataset(x, y), "inputs": torch.utils.data.Subset(x, range(40))}
    keep = run("scale", 0, np=np, model=model, y=y, **sets)["keep"]
    learn = pt.Labels(3 * torch.randn(2, 4), [0, 1])
    assert run("scale", 1, model=model, learn=learn, keep=keep)["result"].kept == 40


def test_answers_and_rankings():
    model, contexts = tasks.bert("ForQuestionAnswering"), texts(2, 1)
    given = {
        "questions": texts(2, 0),
        "contexts": contexts,
        "answers": [contexts[0].split()[0], None],
    }
    given |= {"other_questions": texts(3, 2), "other_contexts": texts(3, 3)}
    names = run("tasks", 0, model=model, tokenizer=tasks.bert_tokenizer(), **given)
    assert pt.tune(model, names["learn"], names["keep"]).ok
    columns = "queries", "positives", "negatives", "other_queries", "firsts", "seconds"
    given = {name: texts(2, seed) for seed, name in enumerate(columns)}
    names = run("tasks", 1, model=tasks.embedder(), **given)
    assert pt.tune(names["model"], names["learn"], names["keep"]).ok


def test_speech_and_chats(any_perplexity):
    import soundfile

    soundfile.write("seven.wav", tasks.tone(7), tasks.RATE)
    assert len(run("tasks", 2, processor=tasks.speech_processor())["learn"]) == 1
    model, tokenizer = chat_model()
    messages = [*asked("Oslo"), {"role": "assistant", "tool_calls": [CALL]}]
    names = run("tasks", 3, tokenizer=tokenizer, messages=messages, tools=TOOLS)
    assert pt.tune(model, names["learn"]).ok


def test_a_language_model_with_a_tiny_stand_in(monkeypatch):
    model, tokenizer = language.model("gpt2"), language.tokenizer("gpt2")
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda _: model)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda _: tokenizer)
    run("language-models", 0)
    edited = type(model).from_pretrained("edited")
    assert language.says(edited, tokenizer, "The capital of Australia is").startswith(" Canberra")


def test_a_round_of_handwriting():
    model, x, y = pt.control.ControlledODE(2, 2).double(), *torch.rand(2, 3, 2).double()
    run("control-examples", 0, model=model, x=x, y=y, atol=1e-3, pins=None)
    assert (model(x) - y).abs().max() <= 1e-3


@pytest.mark.parametrize("page", sorted(ROOT.glob("*.md")), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
