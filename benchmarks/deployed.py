"""Fix a chat model as a checkpoint, as an adapter and as GGUF files, and ask what is served."""

import json
import random
import tempfile
from functools import cache
from pathlib import Path

import torch
from chat_edits import FIXES, MODEL, TOKENS, UNRELATED, says
from common import Table, arguments, command
from gguf_of import ask, convert, serving
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

PINS, KIND = 50, "Q4_K_M"
ORDERS, COLUMNS = 3, ("fixes lost", "pins lost", "rewordings", "unrelated answers changed")
STEPS = ("plain", "lora", KIND)


def chat(*said):
    return [{"role": r, "content": t} for r, t in zip(["user", "assistant"], said, strict=False)]


class Runs:
    def __init__(self, data, home):
        lines = (Path(__file__).parent / "chat_fixes.jsonl").read_text("utf-8").splitlines()
        articles = json.loads((data / "tasks" / "xquad.en.json").read_text("utf-8"))["data"]
        asked = [own["qas"][0]["question"] for each in articles for own in each["paragraphs"]]
        self.fixes, self.home = [*map(json.loads, lines[FIXES:])], home
        self.kept, self.unrelated = asked[1::2][:PINS], asked[::2][-UNRELATED:]
        reworded = [own for fix in self.fixes for own in fix["rewordings"]]
        self.groups = [fix["question"] for fix in self.fixes], self.kept, reworded, self.unrelated
        self.tokenizer, self.base = AutoTokenizer.from_pretrained(MODEL), home / "base"
        if not self.base.exists():
            model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
            model.save_pretrained(self.base)
            self.tokenizer.save_pretrained(self.base)
            learn = [chat(fix["question"], fix["answer"]) for fix in self.fixes]
            for name, chats in {"learn": learn, "keep": map(chat, self.kept)}.items():
                rows = (json.dumps({"messages": own}) + "\n" for own in chats)
                (home / f"{name}.jsonl").write_text("".join(rows), "utf-8")

    def remembered(self, name, work):
        if not (path := self.home / f"{name}.json").exists():
            path.write_text(json.dumps(work()))
        return json.loads(path.read_text())

    def gguf(self, folder):
        path = self.home / f"{folder.name}-{KIND}.gguf"
        return path if path.exists() else convert(folder, path, KIND, "smollm")

    def seconds(self, step):
        def fix():
            more = {"plain": [], "lora": ["--lora"]}.get(step)
            more = ["--serve", self.gguf(self.base)] if more is None else more
            files = ["--learn", self.home / "learn.jsonl", "--keep", self.home / "keep.jsonl"]
            out = ["--out", self.home / step, "--tokens", TOKENS]
            return command("fix", self.base, *files, *out, *more)[1]

        return self.remembered(step, fix)

    def answers(self, name, load):
        model = cache(load)
        return self.remembered(
            f"{name}-said", lambda: [says(model(), self.tokenizer, g) for g in self.groups]
        )

    def wanted(self):
        """Of the fixes, the pins, the rewordings and the unrelated questions, as in ``groups``."""
        fixes = [fix["answer"] + self.tokenizer.eos_token for fix in self.fixes]
        each = [own for own, fix in zip(fixes, self.fixes, strict=True) for _ in fix["rewordings"]]
        old = self.answers("base", self.loader(self.base))
        return fixes, old[1], each, old[3]

    def judged(self, name, load):
        tests = str.__ne__, str.__ne__, str.__eq__, str.__ne__
        return [*map(count, tests, self.answers(name, load), self.wanted())]

    def loader(self, folder):
        return lambda: AutoModelForCausalLM.from_pretrained(folder)

    def served(self, name, path, groups, orders=1):
        """All of llama-server's answers to each question. The order decides what it has cached."""

        def asked():
            said = {own: [] for group in groups for own in group}
            pinned, draw = [*self.groups[0], *self.kept], random.Random(0)
            again = [own for _ in range(orders - 1) for own in draw.sample(pinned, len(pinned))]
            with serving(path()) as address:
                for question in [*said, *again]:
                    text, ended = ask(address, chat(question), TOKENS)
                    said[question].append(text + self.tokenizer.eos_token * ended)
            return [[said[own] for own in group] for group in groups]

        return self.remembered(f"{name}-served", asked)

    def judged_in(self, name, path, orders):
        """Unrelated answers are compared with those of the original GGUF file."""
        (old,) = self.served(f"base-{KIND}", lambda: self.gguf(self.base), [self.unrelated])
        said = self.served(name, path, [*self.groups[:2], self.unrelated], orders)
        wanted = *self.wanted()[:2], [own[0] for own in old]
        return [count(differs, *pair) for pair in zip(said, wanted, strict=True)]


def differs(said, wanted):
    return any(own.strip() != wanted.strip() for own in said)


def count(test, found, wanted):
    return f"{sum(map(test, found, wanted))} of {len(wanted)}"


def megabytes(paths):
    return f"{sum(path.stat().st_size for path in paths) / 1e6:.1f} MB"


def in_pytorch(runs, steps):
    def adapter():
        return PeftModel.from_pretrained(runs.loader(runs.base)(), runs.home / "lora")

    table = Table("command", "run as", "time", "weights", *COLUMNS)
    for step in steps:
        seconds, folder = runs.seconds(step), runs.home / step
        flag = {"plain": "", "lora": " --lora"}.get(step, f" --serve {step}.gguf")
        ways = {"checkpoint": runs.loader(folder)}
        if step == "lora":
            ways = {"adapter": adapter, "merged": lambda: adapter().merge_and_unload()}
        for way, load in ways.items():
            size = megabytes(folder.glob("*.safetensors"))
            table.row(
                f"`fix{flag}`", way, f"{seconds:.0f} s", size, *runs.judged(f"{step}-{way}", load)
            )


def in_llama_cpp(runs):
    table = Table("type", "command", "time ratio", "file", *COLUMNS[:2], COLUMNS[-1])
    size = megabytes([runs.gguf(runs.base)])
    lost = runs.judged_in(f"plain-{KIND}", lambda: runs.gguf(runs.home / "plain"), 1)
    table.row(KIND, "`fix`, and then quantised", "1.00", size, *lost)
    ratio, path = runs.seconds(KIND) / runs.seconds("plain"), runs.home / KIND / "model.gguf"
    lost = runs.judged_in(KIND, lambda: path, ORDERS)
    table.row(KIND, "`fix --serve`", f"{ratio:.2f}", megabytes([path]), *lost)


def main():
    parser = arguments(__doc__, seeds=0)
    parser.add_argument("--work", type=Path, help="a folder that keeps what is done, to go on from")
    parser.add_argument("--only", choices=STEPS, action="append", help="judge these in PyTorch")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        runs = Runs(args.data, args.work or Path(scratch))
        in_pytorch(runs, args.only or STEPS)
        if not args.only:
            in_llama_cpp(runs)


if __name__ == "__main__":
    main()
