"""Teach a model the rows of a file, while its pins keep their answers."""

import argparse
import os
import time

from pintune._cli import flags
from pintune._cli.console import conclude, note
from pintune._cli.report import summary

LEAST_GIB = 0.001


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL)
    parser.add_argument(
        "--learn",
        required=True,
        action="append",
        metavar="FILE",
        help="inputs with the answers that they must get, or a folder whose pins must hold. "
        "This and the next two may be repeated",
    )
    parser.add_argument(
        "--keep",
        action="append",
        metavar="FILE",
        help="inputs to pin; without labels, to today's answers",
    )
    parser.add_argument(
        "--holdout", action="append", metavar="FILE", help="labelled inputs to measure on, unpinned"
    )
    parser.add_argument(
        "--replace", action="store_true", help="let a fix overrule a stated pin on the same input"
    )
    flags.add_out(parser)
    flags.add_history(parser)
    parser.add_argument(
        "--confidence",
        type=float,
        metavar="P",
        help="the least probability for each fix, such as 0.9; pins that have it keep it "
        "(default: the folder's; 0 for none)",
    )
    parser.add_argument(
        "--reach",
        type=float,
        metavar="R",
        help="from 0, the least change, to 1, which learns the pattern behind the fixes and "
        "changes the most other answers (default: 0.5 for labels, else 0)",
    )
    parser.add_argument(
        "--no-vary",
        dest="vary",
        action="store_false",
        help="do not carry the fixes over to typos, shifts and other small variations of them",
    )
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
        help="the margin for a fix to aim for, in place of the default --reach "
        "(the least change has 0.5, or 1 for a language model)",
    )
    parser.add_argument(
        "--tolerance",
        type=flags.positive,
        help="for a model that predicts a number, how near the new pins must be",
    )
    parser.add_argument(
        "--no-pins",
        action="store_true",
        help="write the model alone, with no history: no pins, no report and no undo",
    )
    flags.add_serve(parser)
    flags.add_budget(parser, "a budget on --holdout (past it, nothing is written)")
    training = parser.add_argument_group("training, for a new domain or many new rows")
    training.add_argument(
        "--train",
        action="store_true",
        help="fine-tune on --learn under the pins, then fix the rest",
    )
    training.add_argument(
        "--epochs",
        type=flags.count,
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
    parser.add_argument(
        "--lossy-images",
        action="store_true",
        help="pin images of which the model doesn't see all: their depth, or their transparency",
    )
    tasks = flags.add_tasks(parser)
    tasks.add_argument(
        "--widen",
        action="store_true",
        default=None,
        help="let an answer that ends inside one of the model's tokens grow to the whole token",
    )
    tasks.add_argument(
        "--query-only",
        action="store_true",
        default=None,
        help="tune only how an embedding model reads queries, so that your index stays valid",
    )
    language = flags.add_language(parser)
    language.add_argument(
        "--end", action="store_true", default=None, help="the answer must stop after a completion"
    )
    language.add_argument(
        "--freeze-date",
        action="store_true",
        default=None,
        help="write today's date into a chat template that reads the clock, so that pins last",
    )
    language.add_argument(
        "--reference",
        action=flags.Once,
        metavar="FILE",
        help="ordinary text to spare, and to measure perplexity on (default: the model's own)",
    )
    language.add_argument(
        "--max-perplexity-rise",
        type=lambda text: flags.positive(text.removesuffix("%")),
        metavar="PERCENT",
        help="how far that perplexity may rise; past it, nothing is written (default: 5)",
    )


def run(args: argparse.Namespace) -> int:
    start = time.perf_counter()
    if not args.train and (args.epochs or args.learning_rate):
        raise ValueError("--epochs and --learning-rate need --train")
    if args.confidence and not 0 < args.confidence < 1:
        raise ValueError(
            f"--confidence is a probability between 0 and 1, such as 0.9; got {args.confidence:g}"
        )
    if args.reach and not 0 < args.reach <= 1:
        raise ValueError(f"--reach is from 0 to 1; got {args.reach:g}")
    for role in ("learn", "keep", "holdout"):
        setattr(args, role, [*dict.fromkeys(getattr(args, role) or ())])
    flags.read_budget(args, held_out=bool(args.holdout))
    flags.served(args, ())
    if args.memory < LEAST_GIB:
        raise ValueError(f"--memory is in GiB, and at least {LEAST_GIB}; got {args.memory:g}")
    args.distributed = "TORCHELASTIC_RUN_ID" in os.environ  # By torchrun.
    if args.distributed and args.device == "cuda":
        args.device = f"cuda:{os.environ['LOCAL_RANK']}"
    from pintune._cli.operations import fixing
    from pintune._cli.store.history import beside, report_of

    if args.distributed and int(os.environ["RANK"]):
        args.json = False  # The first process speaks for all.
        fixing.assist(args)
        return 0
    step, found = fixing.fix(args)
    seconds = time.perf_counter() - start
    if found.warning and args.json:
        note(summary.warning(found.warning))
    report = "" if args.no_pins else f"; see {report_of(args.out)}"
    lines = [*summary.lines(step, found), f"Wrote {args.out} in {seconds:.0f} s{report}"]
    details = summary.record(step, found) | {"history": None if args.no_pins else beside(args.out)}
    return conclude(args, "solved", "\n".join(lines), **details, seconds=seconds)
