"""``pintune fix`` on a real model of each task, beside distilled replay on the same parameters.

Every model is judged after a reload, through its usual serving call.
"""

import importlib
import json
import random
import sys
import tempfile
from pathlib import Path

import transformers
from common import Table, arguments, command, timed
from tasks.peer import distilled_replay

TASKS = {
    "entities": "entities:Entities",
    "answers": "answers:Answers",
    "embedder": "rankings:Embedder",
    "translation": "translation:Translation",
    "speech": "speech:Speech",
    "chat": "chat:Chat",
}


def main():
    parser = arguments(__doc__, seeds=0)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--work", type=Path, help="keep the chosen rows and the models here")
    parser.add_argument("--only", choices=["pintune", "peer"])
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    module, _, name = TASKS[args.task].partition(":")
    task = getattr(importlib.import_module(f"tasks.{module}"), name)(args.data.resolve() / "tasks")
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.work or Path(scratch)
        folder.mkdir(exist_ok=True)
        compare(task, folder, args.seed, args.only)


def remembered(path, make):
    if not path.exists():
        path.write_text(json.dumps(make()))
    return json.loads(path.read_text())


def compare(task, folder, seed, only):
    rows = remembered(folder / "rows.json", lambda: task.split(random.Random(seed)))
    fixes, pins, held = rows
    before = remembered(folder / "before.json", lambda: task.serve(task.model, held))
    files = []
    for role, part in {"learn": fixes, "keep": pins}.items():
        lines = (json.dumps(task.written(row, role)) + "\n" for row in part)
        (folder / f"{role}.jsonl").write_text("".join(lines))
        files += [f"--{role}", folder / f"{role}.jsonl"]
    table = Table("method", "broken", "worse", "better", task.measure, *task.extras, "peak memory")

    def judge(title, model, memory=""):
        said = before if model is None else task.serve(model, held)
        pairs = zip(fixes + pins, task.serve(model, fixes + pins), strict=True) if model else ()
        broken = sum(not task.holds(*pair) for pair in pairs) if model else len(fixes)
        scores = f"{task.score(held, said):.2f}", *task.more(model or task.model, rows)
        table.row(title, broken, *task.flips(held, before, said), *scores, memory)

    judge("before", None)
    with tempfile.TemporaryDirectory() as scratch:
        for number, flags in enumerate(task.settings if only != "peer" else ()):
            out = Path(scratch, str(number))
            _, seconds, peak = command("fix", task.model, *files, *task.flags, *flags, "--out", out)
            print(f"{flags}: {seconds:.0f} s", file=sys.stderr)
            judge(f"`{' '.join(['pintune fix', *flags])}`", str(out), f"{peak:.1f} GB")
        peers = (
            distilled_replay(task, fixes, pins, Path(scratch)) if only != "pintune" else iter(())
        )
        while (found := timed(next, peers, None))[0]:
            print(f"{found[0][0]}: {found[1]:.0f} s", file=sys.stderr)
            judge(*found[0])


if __name__ == "__main__":
    main()
