"""List the rounds that made a folder."""

import argparse

from pintune._cli import flags
from pintune._cli.console import say, say_json
from pintune._cli.figures import held_out, level
from pintune._cli.formats.cells import counted, listed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a folder that pintune wrote")
    flags.add_history(parser)
    flags.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from pintune._cli.store.folder import round_record
    from pintune._cli.store.history import read_history

    ledger = read_history(
        args.folder, args.history, lambda path, *_: path.read_bytes().splitlines()
    )
    if args.json:
        rounds = [
            {"round": number, **round_record(step), "removed": len(step.removed)}
            for number, step in enumerate(ledger.rounds, 1)
        ]
        state = {"kind": ledger.kind, "pins": len(ledger.pins), "confidence": ledger.confidence}
        state["serve"] = ledger.serve
        say_json({"ok": True, **state, "rounds": rounds})
        return 0
    for number, step in enumerate(ledger.rounds, 1):
        counts = {"learned": step.learned, "skipped": step.skipped, "removed": len(step.removed)}
        changes = [f"{what} {count:,}" for what, count in counts.items() if count]
        say(f"Round {number}  {step.time}  {step.command} {step.model}")
        say("  " + ", ".join(f"{role}: {name}" for role, name in step.files.items()))
        say("  " + ", ".join([*changes, counted(step.pins, "pin")]))
        if step.confidence:
            say(f"  confidence: at least {level(step.confidence)}")
        if step.serve:
            say(f"  also checked in: {listed(step.serve)}")
        if step.new_labels:
            say(f"  new labels: {listed(step.new_labels)}")
        if step.holdout:
            say(f"  {'in PyTorch: ' * bool(step.serve)}{held_out(step.holdout)}")
            if step.holdout.get("dropped"):
                say("  WARNING: that drop is more than chance explains")
        for name, change in step.measures.items():
            say(f"  {name} {change['before']:.2f} -> {change['after']:.2f}")
    if not ledger.rounds:
        say("No rounds: all have been undone.")
    return 0
