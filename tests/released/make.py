"""Write ``data/`` with a released pintune. What is there came from 0.1.0, commit ae12056.

With that commit checked out in RELEASE, from the root of this repository:

    PYTHONPATH=RELEASE/src:RELEASE:. python -m tests.released.make

Never run it on later code to make a test pass: users have these files, and rely on these names.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import peft
import torch
import transformers
from safetensors.torch import save_file

import pintune as pt
from tests.kit import PLANT_COLUMNS, WORDS, picture, plants, run, texts, write
from tests.language import tiny
from tests.released import cases, surface
from tests.released.cases import DATA

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 16, "initializer_range": 0.3}


class Story:
    """Rounds on one model, and what the release says of the folder after each."""

    def __init__(self, name, start, probe, flags=()):
        self.name, self.folder, self.probe, self.states = name, start, probe, []
        self.flags = flags  # For predict.
        self.note()

    def note(self):
        pinned = Path(self.folder, "pintune").exists()
        state = {
            "weights": cases.weights_digest(self.folder),
            "pins": run("verify", self.folder, "--json").json["pins"] if pinned else 0,
            "flags": self.flags,
            "predictions": run("predict", self.folder, self.probe, *self.flags).predictions,
        }
        self.states.append(state)

    def then(self, command, *flags):
        out = f"{self.name}-{len(self.states)}"
        run(command, self.folder, *flags, "--out", out)
        self.folder = out
        self.note()

    def store(self, header, row):
        """``row`` is a fix for later code to make."""
        target = DATA / "folders" / self.name
        shutil.copytree(self.folder, target, ignore=shutil.ignore_patterns("report.html", "*.md"))
        shutil.copy(self.probe, DATA / "inputs" / f"{self.name}.csv")
        write(DATA / "inputs" / f"{self.name}-fix.csv", header, [row])
        log = run("log", self.folder, "--json").json
        dump(DATA / "expected" / f"{self.name}.json", {"states": self.states, "log": log})


def dump(path, value):
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", "utf-8")


def other(folder, file, names):
    """For each row of ``file``, the one of two labels that the model does not give."""
    return [names[said == names[0]] for said in run("predict", folder, file).predictions]


def bert(folder, labels, **settings):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    config = transformers.BertConfig(
        vocab_size=len(words),
        max_position_embeddings=32,
        id2label=dict(enumerate(labels)),
        label2id={name: i for i, name in enumerate(labels)},
        **SMALL,
        **settings,
    )
    torch.manual_seed(0)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab={w: i for i, w in enumerate(words)}).save_pretrained(folder)
    return folder


def classes(name, start, column, inputs, names):
    """Fixes with recorded pins and a held-out set, a replaced pin, a new label, and an unpin."""
    story = Story(name, start, write("probe.csv", column, zip(inputs)))
    wrong, header = other(start, story.probe, names), f"{column},label"
    rows = list(zip(inputs, wrong, strict=True))
    learn, keep = write("learn.csv", header, rows[:2]), write("keep.csv", column, zip(inputs[2:5]))
    held = write("holdout.csv", header, rows[5:])
    story.then("fix", "--learn", learn, "--keep", keep, "--holdout", held)
    back = [(inputs[0], names[wrong[0] == names[0]])]
    story.then("fix", "--learn", write("replace.csv", header, back), "--replace")
    novel = write("novel.csv", header, [(inputs[5], "Mixed")])
    story.then("fix", "--learn", novel, "--new-label", "Mixed")
    story.then("unpin", write("unpin.csv", column, [(inputs[1],)]))
    story.store(header, (inputs[6], other(story.folder, story.probe, names)[6]))


def text_folders():
    names, inputs = ("Negative", "Positive"), texts(7, 1)
    classes("text", bert("base", names), "text", inputs, names)

    model = transformers.AutoModelForSequenceClassification.from_pretrained("base")
    config = peft.LoraConfig(task_type="SEQ_CLS", r=4, target_modules="all-linear")
    peft.get_peft_model(model, config).save_pretrained("adapter")
    classes("adapter", "adapter", "text", inputs, names)
    shutil.copytree("base", DATA / "base")

    tags = bert("tags", ("red", "green", "blue"), problem_type="multi_label_classification")
    story = Story("multi-label", tags, write("probe.csv", "text", zip(inputs)))
    learn = write("learn.csv", "text,label", [(inputs[0], "red|blue"), (inputs[1], "green")])
    story.then("fix", "--learn", learn, "--keep", write("keep.csv", "text", zip(inputs[2:5])))
    again = write("replace.csv", "text,label", [(inputs[0], "blue")])
    story.then("fix", "--learn", again, "--replace")
    story.store("text,label", (inputs[6], "green"))

    pairs, header = list(zip(inputs, texts(7, 2), strict=True)), "text,text_pair"
    scores = bert("scores", ("score",), problem_type="regression")
    story = Story("scored-pairs", scores, write("probe.csv", header, pairs))
    learn = write("learn.csv", f"{header},label", [(*pairs[0], 1.5), (*pairs[1], -0.5)])
    story.then("fix", "--learn", learn, "--keep", write("keep.csv", header, pairs[2:5]))
    again = write("replace.csv", f"{header},label", [(*pairs[0], 0.5)])
    story.then("fix", "--learn", again, "--replace", "--tolerance", 0.05)
    story.store(f"{header},label", (*pairs[6], 1.0))


def image_folder():
    config = transformers.ViTConfig(
        image_size=8, patch_size=4, id2label={0: "cat", 1: "dog"}, **SMALL
    )
    torch.manual_seed(0)
    transformers.ViTForImageClassification(config).save_pretrained("vit")
    transformers.ViTImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained("vit")
    inputs = [picture(Path(f"pictures/{seed}.png"), seed).as_posix() for seed in range(7)]
    classes("image", "vit", "image", inputs, ("cat", "dog"))
    shutil.copytree("pictures", DATA / "inputs" / "pictures")


def language_folder():
    cases.speaker().float().save_pretrained("speaker")
    tiny.tokenizer("gpt2").save_pretrained("speaker")
    prompts, header = tiny.PROMPTS, "prompt,completion,subject"
    Path("text.txt").write_text("".join(tiny.TEXT))
    probe = write("probe.csv", "prompt", zip(prompts[:4]))
    story = Story("language", "speaker", probe, ["--no-chat", "--tokens", 2])
    learn = write("learn.csv", header, [(prompts[0], " Oslo", "France"), (prompts[1], " Lima", "")])
    keep = write("keep.csv", "prompt", zip(prompts[2:4]))
    story.then("fix", "--learn", learn, "--keep", keep, "--tokens", 2, "--reference", "text.txt")
    again = write("replace.csv", header, [(prompts[0], " Paris", "France")])
    story.then("fix", "--learn", again, "--replace", "--end")
    story.then("unpin", write("unpin.csv", "prompt", [(prompts[1],)]))
    story.flags = []  # From here on, the folder remembers both.
    story.then("fix", "--learn", write("chat.csv", header, [("Peru?", "Lima", "")]), "--chat")
    story.store(header, ("Japan?", "T", ""))


# `fit` has no flag for the size of a network, but a folder records it.
@mock.patch("pintune._integrations.tables.networks.Ode.__init__.__defaults__", (4, 16, 4))
@mock.patch("pintune._integrations.tables.networks.Mlp.__init__.__defaults__", (32,))
def table_folders():
    rows = plants(24, 0)
    table, probe = write("plants.csv", PLANT_COLUMNS, rows), write("p.csv", PLANT_COLUMNS, rows[:8])

    def fix(*row):
        return "--learn", write("learn.csv", PLANT_COLUMNS, [row])

    run("fit", table, "--target", "kind", "--ignore", "yield", "--epochs", 150, "--out", "kinds")
    story = Story("table", "kinds", probe)
    story.then("fix", *fix(*rows[0][:3], "Oak" if rows[0][3] != "Oak" else "Moss", 1), "--replace")
    story.then("fix", *fix(3500, "", "sand", "Palm", 40), "--new-label", "Palm")
    story.then("unpin", write("unpin.csv", PLANT_COLUMNS, rows[1:3]))
    story.store(PLANT_COLUMNS, (400, 12, "clay", "Moss", 4))

    flags = "--model", "mlp", "--epochs", 150, "--tolerance", 0.5
    run("fit", table, "--target", "yield", *flags, "--out", "yields")
    story = Story("table-of-numbers", "yields", probe)
    story.then("fix", *fix(3000, 12, "sand", "Oak", 30), "--tolerance", 0.1)
    story.store(PLANT_COLUMNS, (400, 12, "clay", "Moss", 2))


def library_files():
    for name, (_, sets) in cases.saved_pins().items():
        pt.save_pins(sets, DATA / "pins" / f"{name}.safetensors")
    model, keep = cases.guarded()
    with pt.protect(model.train(), keep) as guard:
        cases.train(model, guard, range(4))
        guard.save(DATA / "guard.safetensors")
        save_file(model.state_dict(), DATA / "model-at-save.safetensors")
        cases.train(model, guard, range(4, 8))
    save_file(model.state_dict(), DATA / "model-at-end.safetensors")
    guard.result.patch.save(DATA / "patch.safetensors")
    for name in cases.PROBLEMS:
        save_file(cases.change(name), DATA / "changes" / f"{name.replace(' ', '-')}.safetensors")


def main():
    shutil.rmtree(DATA, ignore_errors=True)
    for name in ("folders", "inputs", "expected", "pins", "changes"):
        (DATA / name).mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # Folders remember the names that they were given: keep those relative.
        language_folder()
        text_folders()
        image_folder()
        table_folders()
        os.chdir(DATA)
    library_files()
    lines = [f"{json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(surface.describe().items())]
    (DATA / "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
