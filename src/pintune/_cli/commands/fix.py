"""Teach a model the rows of a file, while its pins keep their answers."""

import argparse
import os
import time

from pintune._cli import flags
from pintune._cli.console import conclude, held_out, holding
from pintune._cli.formats.cells import counted
from pintune._cli.store.pin_lines import pin_record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL)
    parser.add_argument(
        "--learn",
        required=True,
        metavar="FILE",
        help="inputs with the answers that they must get, or a folder whose pins must hold",
    )
    parser.add_argument(
        "--keep", metavar="FILE", help="inputs to pin; without labels, to today's answers"
    )
    parser.add_argument("--holdout", metavar="FILE", help="labelled inputs to measure on, unpinned")
    parser.add_argument(
        "--replace", action="store_true", help="let a fix overrule a stated pin on the same input"
    )
    flags.add_out(parser)
    parser.add_argument(
        "--new-label", action="append", default=[], metavar="NAME", help="add this class"
    )
    parser.add_argument(
        "--params",
        action="append",
        default=[],
        metavar="GLOB",
        help="the parameters that may change; repeat for more (default: suits the model)",
    )
    parser.add_argument(
        "--headroom",
        type=flags.positive,
        metavar="LOGITS",
        help="the margin to aim for; more reaches further beyond the fixes "
        "(default: 0.5, or 1 for a language model)",
    )
    parser.add_argument(
        "--tolerance",
        type=flags.positive,
        help="for a model that predicts a number, how near the new pins must be",
    )
    parser.add_argument(
        "--no-pins",
        action="store_true",
        help="write the checkpoint alone, without the pins and the report, which hold your data",
    )
    training = parser.add_argument_group("training, for a new domain or many new rows")
    training.add_argument(
        "--train",
        action="store_true",
        help="fine-tune on --learn under the pins, then fix the rest",
    )
    training.add_argument(
        "--epochs",
        type=flags.whole,
        metavar="N",
        help="passes over --learn (default: suits the model)",
    )
    training.add_argument(
        "--learning-rate", type=flags.positive, metavar="RATE", help="the peak rate (likewise)"
    )
    flags.add_device(parser)
    parser.add_argument(
        "--memory",
        type=flags.positive,
        default=2.0,
        metavar="GIB",
        help="working memory, beside the model and the pins (default: 2)",
    )
    flags.add_json(parser, pins=0, broken=[], learned=0, skipped=0, holdout=None, seconds=None)
    flags.add_columns(parser, labels=True)
    flags.add_dialect(parser)
    language = flags.add_language(parser)
    language.add_argument(
        "--end", action="store_true", default=None, help="the answer must stop after a completion"
    )
    language.add_argument(
        "--reference",
        metavar="FILE",
        help="ordinary text to spare, and to measure perplexity on (default: the model's own)",
    )


def run(args: argparse.Namespace) -> int:
    start = time.perf_counter()
    if not args.train and (args.epochs or args.learning_rate):
        raise ValueError("--epochs and --learning-rate need --train")
    args.distributed = "TORCHELASTIC_RUN_ID" in os.environ  # By torchrun.
    if args.distributed and args.train:
        raise ValueError("--train works in one process; run it without torchrun")
    if args.distributed and args.device == "cuda":
        args.device = f"cuda:{os.environ['LOCAL_RANK']}"
    from pintune._cli.operations import fixing

    if args.distributed and int(os.environ["RANK"]):
        args.json = False  # The first process speaks for all.
        fixing.assist(args)
        return 0
    step, found = fixing.fix(args)
    seconds = time.perf_counter() - start
    lines = [f"Learned {counted(step.learned, 'fix')}. {holding(step.pins)} on the saved files."]
    if found.skipped:
        rows = counted(step.skipped, "row")
        lines.append(f"Skipped {rows} of --keep that the model already got wrong.")
    if found.replaced:
        lines.append(f"Replaced {counted(len(found.replaced), 'pin')} that a fix contradicts.")
    for name, change in step.measures.items():
        title, before, after = found.titles[name], change["before"], change["after"]
        lines.append(f"{title[0].upper()}{title[1:]}: {before:.2f} -> {after:.2f}.")
    if step.holdout:
        lines.append(f"{held_out(step.holdout)}.")
    else:
        lines.append("Inputs without a pin may have changed; measure that with --holdout.")
    report = "" if args.no_pins else f"; see {args.out / 'report.html'}"
    return conclude(
        args,
        "solved",
        "\n".join([*lines, f"Wrote {args.out} in {seconds:.0f} s{report}"]),
        pins=step.pins,
        broken=[],
        learned=step.learned,
        skipped=step.skipped,
        holdout=step.holdout,
        seconds=seconds,
        replaced=len(found.replaced),
        new_labels=step.new_labels,
        skipped_rows=[pin_record(pin) for pin in found.skipped],
        **step.measure_keys,
    )
