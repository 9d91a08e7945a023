"""Teach a model the rows of a file, while its pins keep their answers."""

import argparse
import io
import os
from contextlib import redirect_stderr

from pintune._cli import flags
from pintune._cli.console import note, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL)
    parser.add_argument(
        "--learn",
        action="append",
        metavar="FILE",
        help="inputs with the answers that they must get, a VNN-LIB file, or a folder whose "
        "pins must hold. This and the next two may be repeated",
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
        "--traffic",
        action=flags.Once,
        metavar="FILE",
        help="a log of inputs without answers, to bound how many answers change and to harm less",
    )
    flags.add_max_changed(parser, "take the furthest reach that meets it, or write nothing")
    parser.add_argument(
        "--reviewed",
        action=flags.Once,
        metavar="FILE",
        help="a review.csv with answers filled in; those rows become pins",
    )
    parser.add_argument(
        "--distil-from",
        metavar="MODEL",
        help="the classifier that this retrained one replaces; fewer of its right answers are lost",
    )
    parser.add_argument(
        "--distil-share",
        type=float,
        default=0.5,
        metavar="S",
        help="how much of the way the logits move towards that model's (default: 0.5)",
    )
    flags.switch(parser, "--replace", "let a fix overrule a stated pin on the same input")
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
        "changes the most other answers (default: 0.5 for labels; an edit of a language model "
        "follows its question, or with a reach above 0 its subject)",
    )
    flags.switch(
        parser,
        "--no-vary",
        "do not carry the fixes over to typos, shifts and other small variations of them",
    )
    parser.add_argument("--new-label", action="append", metavar="NAME", help="add this class")
    parser.add_argument(
        "--params",
        action="append",
        metavar="GLOB",
        help="the parameters that may change; repeat for more (default: suits the model)",
    )
    parser.add_argument(
        "--headroom",
        type=float,
        metavar="LOGITS",
        help="the margin for a fix to aim for, in place of the default --reach "
        "(the least change has 0.5, or 1 for a language model)",
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        help="for a model that predicts a number, how near the new pins must be",
    )
    flags.switch(
        parser,
        "--no-pins",
        "write the model alone, with no history: no pins, no report and no undo",
    )
    flags.switch(parser, "--lora", "write the fix as a PEFT adapter on the untouched model")
    parser.add_argument(
        "--lora-rank", type=int, metavar="R", help="the highest rank that it may have (default: 64)"
    )
    flags.add_serve(parser, ", or the model's FILE.gguf, of which --out gets a fixed copy")
    flags.add_budget(parser, "a budget on --holdout (past it, nothing is written)")
    training = parser.add_argument_group("training, for a new domain or many new rows")
    flags.switch(training, "--train", "fine-tune on --learn under the pins, then fix the rest")
    training.add_argument(
        "--epochs",
        type=int,
        metavar="N",
        help="passes over --learn (default: suits the model)",
    )
    training.add_argument(
        "--learning-rate", type=float, metavar="RATE", help="the peak rate (likewise)"
    )
    flags.add_device(parser)
    parser.add_argument(
        "--memory",
        type=float,
        metavar="GIB",
        help="working memory, beside the model and the pins (default: 2)",
    )
    flags.add_json(parser, pins=0, broken=[], learned=0, skipped=0, holdout=None, seconds=None)
    flags.add_columns(parser, labels=True)
    flags.add_dialect(parser)
    flags.switch(
        parser,
        "--lossy-images",
        "pin images of which the model doesn't see all: their depth, or their transparency",
    )
    tasks = flags.add_tasks(parser)
    flags.switch(
        tasks,
        "--widen",
        "let an answer that ends inside one of the model's tokens grow to the whole token",
    )
    flags.switch(
        tasks,
        "--query-only",
        "tune only how an embedding model reads queries, so that your index stays valid",
    )
    flags.add_regions(parser)
    language = flags.add_language(parser)
    flags.switch(language, "--end", "the answer must stop after a completion")
    flags.switch(
        language,
        "--freeze-date",
        "write today's date into a chat template that reads the clock, so that pins last",
    )
    language.add_argument(
        "--reference",
        action=flags.Once,
        metavar="FILE",
        help="ordinary text to spare, and to measure perplexity on (default: the model's own)",
    )
    language.add_argument(
        "--max-perplexity-rise",
        type=lambda text: float(text.removesuffix("%")),
        metavar="PERCENT",
        help="how far that perplexity may rise; past it, nothing is written (default: 5)",
    )


def run(args: argparse.Namespace) -> int:
    from pintune._workflow.fix import fix

    distributed = "TORCHELASTIC_RUN_ID" in os.environ  # By torchrun.
    if distributed:
        args.device = f"cuda:{os.environ['LOCAL_RANK']}" if args.device == "cuda" else args.device
    given, helper = flags.keywords(args), distributed and int(os.environ["RANK"])
    if helper:  # The first process speaks for all.
        args.json = False
        with redirect_stderr(io.StringIO()):
            return int(not fix(**given, distributed=True))
    result = fix(**given, distributed=distributed)
    if result.warning and args.json:
        note(f"WARNING: {result.warning}.")
    return show(result, args)
