"""``pintune fix`` on a real model of each task, beside distilled replay on the same parameters.

Every model is judged after a reload, through its usual serving call.
"""

import importlib
import json
import random
import tempfile
import time
from pathlib import Path

import transformers
from common import Table, arguments, command, isolated, timed
from tasks.peer import distilled_replay

TASKS = {
    "entities": "entities:Entities",
    "answers": "answers:Answers",
    "cross-encoder": "rankings:CrossEncoder",
    "embedder": "rankings:Embedder",
    "translation": "translation:Translation",
    "speech": "speech:Speech",
    "chat": "chat:Chat",
    "resnet": "photographs:ResNet",
    "vit": "photographs:ViT",
}


def main():
    parser = arguments(__doc__, seeds=0)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--work", type=Path, help="keep the chosen rows here")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    module, _, name = TASKS[args.task].partition(":")
    task = getattr(importlib.import_module(f"tasks.{module}"), name)(args.data.resolve() / "tasks")
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.work or Path(scratch)
        folder.mkdir(exist_ok=True)
        compare(task, folder, args.seed)


def remembered(path, make):
    if not path.exists():
        path.write_text(json.dumps(make()))
    return json.loads(path.read_text())


def compare(task, folder, seed):
    rows = remembered(folder / "rows.json", lambda: task.split(random.Random(seed), folder))
    fixes, pins, held = rows
    before = remembered(folder / "before.json", lambda: task.serve(task.model, held))
    files = []
    for role, part in {"learn": fixes, "keep": pins}.items():
        lines = (json.dumps(task.written(row, role)) + "\n" for row in part)
        (folder / f"{role}.jsonl").write_text("".join(lines))
        files += [f"--{role}", folder / f"{role}.jsonl"]
    columns = "method", "time", "in sweeps", "broken", "worse", "better", task.measure
    table = Table(*columns, *task.extras, "peak memory")

    sweeps = []

    def judge(title, model, seconds, memory=""):
        said = task.serve(model, held)
        answers, sweep = timed(task.serve, model, fixes + pins)
        sweeps.append(sweep if sweeps else task.sweep(model, fixes + pins) or sweep)
        broken = sum(not task.holds(*pair) for pair in zip(fixes + pins, answers, strict=True))
        times = (f"{seconds:.0f} s", f"{seconds / sweeps[0]:.1f}") if seconds else ("", "")
        scores = f"{task.score(held, said):.2f}", *task.more(model, rows)
        table.row(title, *times, broken, *task.flips(held, before, said), *scores, memory)

    scores = f"{task.score(held, before):.2f}", *task.more(task.model, rows)
    table.row("before", "", "", len(fixes), 0, 0, *scores, "")
    with tempfile.TemporaryDirectory() as scratch:
        for number, flags in enumerate(task.settings):
            out = Path(scratch, str(number))
            _, seconds, peak = command("fix", task.model, *files, *task.flags, *flags, "--out", out)
            judge(f"`{' '.join(['pintune fix', *flags])}`", str(out), seconds, f"{peak:.1f} GB")
        given = task, fixes, pins, Path(scratch), time.time()
        for found in isolated(distilled_replay, *given)[0]:
            judge(*found)


if __name__ == "__main__":
    main()
