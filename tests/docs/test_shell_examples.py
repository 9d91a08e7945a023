"""The docs' commands run as they are written, on tiny stand-ins for their models and files."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from pintune._cli.main import build_parser
from tests.docs.test_python_examples import PAGES
from tests.kit import PLANT_COLUMNS, plants, right, run, text_model, texts, write
from tests.language import tiny

pytestmark = pytest.mark.usefixtures("here")


def commands(name):
    """The words after each ``pintune``, and the exit status that its comment names."""
    text = next(page for page in PAGES if page.stem == name).read_text("utf-8")
    script = "".join(re.findall(r"```sh\n(.*?)```", text, re.S)).replace("\\\n", "")
    return [
        (shlex.split(words), int("exits with 1" in rest))
        for words, rest in re.findall(r"\bpintune ([^#>\n]+)(.*)", script)
    ]


def run_all(found):
    return [run(*words, code=code) for words, code in found]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_has_known_flags(page):
    for words, _ in commands(page.stem):
        assert callable(build_parser().parse_args(words).run)


@pytest.mark.parametrize("page", ["README", "tutorial"])
def test_the_first_fix(page, reviews):
    assert "10 pins" in run(*commands(page)[-1][0]).out


def test_the_command_line(reviews):
    for name in ("retrained", "deployed", "candidate"):
        text_model(name)
    write("labelled.csv", "text,label", right(reviews, texts(8, 4)))
    columns = PLANT_COLUMNS.replace("kind", "species")
    write("penguins.csv", columns, plants(40, 0))
    write("more-penguins.csv", columns, plants(2, 1))
    run_all(commands("command-line") + commands("updates") + commands("tables"))
    shutil.copy("examples/reviews/log.csv", ".")
    run_all(commands("traffic"))
    assert Path("diff.html").is_file()
    assert run("verify", "repaired", "--json").json["pins"] == 10


def test_serving(reviews):
    *making, checking = commands("serving")
    Path("inputs.csv").write_text(run_all(making)[-1].out, "utf-8")
    rows = run("predict", "fixed", "inputs.csv", "--scores").rows
    write("answers.csv", ",".join(rows[0]), [row.values() for row in rows])
    assert "10 pins" in run(*checking[0]).out


def test_language_models(any_perplexity):
    tiny.model("gpt2").save_pretrained("openai-community/gpt2")
    tiny.tokenizer("gpt2").save_pretrained("openai-community/gpt2")
    write("edits.csv", "prompt,completion", [(tiny.PROMPTS[0], " Oslo")])
    write("prompts.csv", "prompt", [(prompt,) for prompt in tiny.PROMPTS[1:3]])
    assert "3 pins" in run_all(commands("language-models"))[-1].out
