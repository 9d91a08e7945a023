"""Edit facts in a language model, with 100 other prompts pinned, beside two peers."""

import json
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from itertools import cycle, groupby
from pathlib import Path

import editors
import torch
from common import Table, arguments, isolated, timed
from matplotlib.figure import Figure
from safetensors.torch import load_model, save_model
from texts import by_length
from transformers import AutoModelForCausalLM, AutoTokenizer

import pintune as pt
from pintune._language.editors import split

MODEL, PINS = "openai-community/gpt2", 100
SCORED = 200  # Other prompts are scored for at most this many edits.
BORROWED = range(1, 50, 5)  # A subject is asked the questions of the cases this far on.
FACTS = ("counterfact", "knowedit")


def cases_of(data, name):
    lines = (data / "text" / f"{name}.jsonl").read_text("utf-8").splitlines()
    return [case for case in map(json.loads, lines) if case["subject"] in case["prompt"]]


def other_questions(cases):
    """Pairs of a prompt that asks something else about a subject, and that subject's case.

    KnowEdit has real ones. Elsewhere they are other cases' prompts, with the subject put in.
    """
    if "other_relations" in cases[0]:
        return [(own["prompt"], case) for case in cases for own in case["other_relations"]]
    pairs = ((cases[(i + k) % len(cases)], case) for i, case in enumerate(cases) for k in BORROWED)
    asked = ((other["prompt"].replace(other["subject"], c["subject"]), c) for other, c in pairs)
    return [(prompt, case) for prompt, case in asked if prompt != case["prompt"]]


def other_subjects(cases, strangers):
    """Pairs of a case's question about a subject that has no edit, and that case."""
    pairs = (
        (strangers[(3 * i + k) % len(strangers)], c) for i, c in enumerate(cases) for k in range(3)
    )
    return [(c["prompt"].replace(c["subject"], other["subject"]), c) for other, c in pairs]


class Judge:
    """Measures a model with plain transformers."""

    def __init__(self, data, model=MODEL):
        self.tokenizer = AutoTokenizer.from_pretrained(model, pad_token="<|endoftext|>")
        lines = (data / "text" / "wikitext2_valid.txt").read_text("utf-8").splitlines(True)
        ids = self.tokenizer("".join(lines[len(lines) // 2 :]), verbose=False)["input_ids"]
        every = torch.tensor(ids).unfold(0, 128, 128)
        self.held_out, self.more = (
            every[torch.linspace(0, len(every) - 1, count).long()] for count in (16, 256)
        )

    @torch.no_grad()
    def perplexity(self, model, more=False):
        windows = self.more if more else self.held_out
        losses = [model(ids, labels=ids).loss for ids in windows.split(4)]
        return torch.stack(losses).mean().exp().item()

    def says(self, model, prompts, tokens):
        said = [""] * len(prompts)
        for rows in by_length(torch.tensor([len(prompt) // 4 for prompt in prompts])):
            own = [prompts[row] for row in rows]
            batch = self.tokenizer(own, padding=True, padding_side="left", return_tensors="pt")
            output = model.generate(**batch, do_sample=False, max_new_tokens=tokens, pad_token_id=0)
            for row, ids in zip(rows, output[:, batch["input_ids"].shape[1] :], strict=True):
                said[row] = self.tokenizer.decode(ids)
        return said

    def answered(self, model, prompts, cases):
        """How many prompts get their case's new answer."""
        wanted = [" " + case["target_new"] for case in cases]
        longest = max(map(len, self.tokenizer(wanted)["input_ids"]))
        return sum(map(str.startswith, self.says(model, prompts, longest), wanted))

    def losses(self, model, texts):
        """Of each continuation, per token."""
        losses = torch.empty(len(texts))
        for rows, found, wanted in editors.forced(model, texts):
            each = torch.nn.functional.cross_entropy(found, wanted, reduction="none")
            parts = each.split([len(texts[row][1]) for row in rows])
            losses[rows] = torch.stack([part.mean() for part in parts])
        return losses

    def prefers(self, model, cases, prompt, one, other):
        """The share of prompts after which target ``one`` is likelier per token than ``other``."""
        encode = self.tokenizer.encode
        first, second = (
            self.losses(model, [(encode(c[prompt]), encode(" " + c[key])) for c in cases])
            for key in (one, other)
        )
        return (first < second).float().mean().item()

    def after_subjects(self, model, cases):
        """The perplexity of 16 tokens of unrelated text that follow a mention of each subject."""
        rests = self.held_out[:, 16:].reshape(-1, 16).tolist()
        mentions = [self.tokenizer.encode(f"Yesterday, {case['subject']}") for case in cases]
        return self.losses(model, [*zip(mentions, rests, strict=False)]).mean().exp().item()

    def repeats(self, model, cases):
        """The share of edits whose answer comes again in the 16 tokens after it."""
        said = self.says(model, [f"{case['prompt']} {case['target_new']}" for case in cases], 16)
        return sum(case["target_new"] in own for case, own in zip(cases, said, strict=True)) / len(
            said
        )

    @torch.no_grad()
    def __call__(self, model, cases, pinned, old, strangers):
        some = cases[:: max(1, len(cases) // SCORED)]
        others, asked = zip(*other_questions(some), strict=True)
        swapped, theirs = zip(*other_subjects(some, strangers), strict=True)
        reworded = [case["paraphrase_prompt"] for case in some]
        found = {
            "edits that hold": self.answered(model, [case["prompt"] for case in cases], cases),
            "pins broken": sum(map(str.__ne__, self.says(model, pinned, 1), old)),
            "said": f"{self.answered(model, reworded, some) / len(some):.2f}",
        }
        if "neighborhood_prompt" in cases[0]:
            new, true, prefers = "target_new", "target_true", partial(self.prefers, model, some)
            found["paraphrase"] = f"{prefers('paraphrase_prompt', new, true):.2f}"
            found["neighbours"] = f"{prefers('neighborhood_prompt', true, new):.2f}"
        return found | {
            "perplexity": f"{self.perplexity(model):.2f}",
            "spills": f"{self.answered(model, others, asked) / len(others):.3f}",
            "strays": f"{self.answered(model, swapped, theirs) / len(swapped):.3f}",
            "after the subject": f"{self.after_subjects(model, some):,.0f}",
            "repeats": f"{self.repeats(model, some):.2f}",
        }


class Pinned:
    def __init__(self, model, tokenizer, pinned, subjects=True, **options):
        self.model, self.tokenizer, self.subjects, self.options = (
            model,
            tokenizer,
            subjects,
            options,
        )
        self.pins = pt.Completions.record(model, tokenizer, pinned, max_new_tokens=1)

    def __call__(self, prompts, completions, subjects):
        subjects = subjects if self.subjects else None
        learn = pt.Completions(self.tokenizer, prompts, completions, subjects)
        result = pt.tune(self.model, learn, self.pins, **self.options)
        self.pins = result.pins
        print(result.summary().rpartition("\n")[0], file=sys.stderr)


def with_least_effort(*given):
    """Many edits get no more blocks and text than a few do."""
    split.MOST = split.LEAST
    return Pinned(*given)


METHODS = {
    "unedited": lambda *_: lambda *_: None,
    "pintune": Pinned,
    "pintune, without subjects": partial(Pinned, subjects=False),
    "pintune, least effort": with_least_effort,
    "pintune, reach 0": partial(Pinned, reach=0),
    "pintune, reach 0.1": partial(Pinned, reach=0.1),
    "pintune, reach 0.5": partial(Pinned, reach=0.5),
    "fine-tuning": editors.FineTuning,
    "fine-tuning, rate 0.003": partial(editors.FineTuning, rate=3e-3),
    "null-space editor": editors.NullSpace,
    "null-space editor, clamp 0.25": partial(editors.NullSpace, clamp=0.25),
    "null-space editor, clamp 3": partial(editors.NullSpace, clamp=3.0),
}

USUAL = ("unedited", "pintune", "pintune, reach 0.5", "fine-tuning", "null-space editor")


@contextmanager
def resumed(folder, edit):
    """Whether a round of pintune's is in ``folder`` already. If not, it is put there."""
    if not (folder and isinstance(edit, Pinned)):
        yield False
    elif (pins := folder / "pins.safetensors").exists():
        load_model(edit.model, folder / "model.safetensors")
        edit.pins = pt.load_pins(pins)
        yield True
    else:
        yield False
        folder.mkdir(parents=True, exist_ok=True)
        save_model(edit.model, folder / "model.safetensors")
        pt.save_pins(edit.pins, pins)


def run(name, args, first):
    torch.manual_seed(0)
    cases, each = cases_of(args.data, args.facts), args.edits
    pinned, distinct = [case["prompt"] for case in cases[-PINS:]], {}
    for case in cases[first:-PINS]:  # A prompt may come twice, with two answers.
        distinct.setdefault(case["prompt"], case)
    every, cases = cases, [*distinct.values()][: args.rounds * each]
    edited = {case["subject"] for case in cases}
    strangers = [case for case in every[:-PINS][::-1] if case["subject"] not in edited]
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    judge, seconds = Judge(args.data, args.model), 0.0
    old, edit = judge.says(model, pinned, 1), METHODS[name](model, judge.tokenizer, pinned)
    for start in range(0, len(cases), each):
        own = [(c["prompt"], " " + c["target_new"], c["subject"]) for c in cases[start:][:each]]
        with resumed(args.work and args.work / f"{name}-{first}-{start}", edit) as done:
            seconds += 0 if done else timed(edit, *map(list, zip(*own, strict=True)))[1]
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        model = AutoModelForCausalLM.from_pretrained(folder)
        scores = judge(model, cases, pinned, old, strangers)
        if args.rounds > 1:  # So many subjects do their harm in a few passages on their topics.
            scores["perplexity, more text"] = f"{judge.perplexity(model, more=True):.2f}"
        return seconds, scores


def plot(points, path):
    """A colour for each method, and a shape for each of its settings."""
    figure = Figure(figsize=(7.6, 4), layout="constrained")
    axes, names = figure.subplots(), [name for name in points if name != "unedited"]
    axes.axvspan(0, 0.05, color="0.92", label="at most 5% spill")
    for colour, (_, own) in enumerate(groupby(names, lambda name: name.partition(",")[0])):
        for name, shape in zip(own, cycle("os^")):
            axes.plot(*points[name], shape, color=f"C{colour}", label=name, clip_on=False)
    axes.set_xscale("symlog", linthresh=0.05)
    ticks = 0, 0.025, 0.05, 0.1, 0.2, 0.5, 1
    axes.set_xticks(ticks, map(str, ticks))
    axes.set(xlim=(0, 1.1), ylim=(0, 1), ylabel="rewordings that get the new answer")
    axes.set(xlabel="other questions about the subject that get it (logarithmic past 0.05)")
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=150)


def main():
    parser = arguments(__doc__, seeds=0)
    parser.add_argument("--facts", choices=FACTS, default=FACTS[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--edits", type=int, default=50, help="in each round")
    parser.add_argument("--first", type=int, nargs="+", default=[0], help="cases to start from")
    parser.add_argument("--method", choices=METHODS, action="append")
    parser.add_argument("--untimed", action="store_true", help="on a machine that is busy")
    parser.add_argument("--work", type=Path, help="keep pintune's rounds here, to resume a run")
    parser.add_argument("--plot", help="a file for a plot of rewordings against spills")
    args, table, points = parser.parse_args(), None, {}
    for first in args.first:
        for name in args.method or USUAL:
            (seconds, scores), peak = isolated(run, name, args, first)
            cells = {"from case": first, "method": name, **scores, "memory": f"{peak:.1f} GB"}
            cells |= {} if args.untimed else {"time": f"{seconds:.0f} s"}
            table = table or Table(*cells)
            table.row(*cells.values())
            points[name] = float(scores["spills"]), float(scores["said"])
    if args.plot:
        plot(points, args.plot)


if __name__ == "__main__":
    main()
