import json
import subprocess
import sys

from pintune._cli.main import main


def test_the_demo_keeps_the_pins_that_fine_tuning_breaks(capsys):
    assert main(["demo", "--json"]) == 0
    demo = json.loads(capsys.readouterr().out)
    runs = {run["method"]: run for run in demo["runs"]}
    assert runs["before"]["accuracy"] > 0.9
    assert runs["pintune"]["learned"] == runs["fine-tuning"]["learned"] == demo["fixes"]
    assert runs["pintune"]["broken"] == 0 < runs["fine-tuning"]["broken"]
    assert runs["pintune"]["negative_flips"] < runs["fine-tuning"]["negative_flips"]


def test_help_answers_without_importing_torch():
    code = (
        "import sys; from pintune._cli.main import build_parser; "
        "print(build_parser().format_help()); assert 'torch' not in sys.modules"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "demo" in run.stdout
