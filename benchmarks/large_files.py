"""The commands on large files: a table at two sizes, and long logs."""

import tempfile
from pathlib import Path

import numpy as np
from common import Table, arguments, command

ROWS, FIXES = (20_000, 200_000), 10
LOGS = (10_000, 1_000_000, 10_000_000)


def letters(data, count, path, noise=0.1):
    """The public rows over and over, each with a little noise, so that all differ."""
    rows = np.loadtxt(data / "tabular" / "letter-recognition.data", str, delimiter=",")
    draw, rows = np.random.default_rng(count), np.resize(rows, (count, 17))
    x = rows[:, 1:].astype(float) + draw.normal(0, noise, (count, 16))
    header = ",".join(["letter", *(f"x{i}" for i in range(16))])
    cells = np.column_stack([rows[:, 0], x.round(3).astype(str)])
    np.savetxt(path, cells, "%s", ",", header=header, comments="")
    return path


def tables(data, folder):
    fixes = letters(data, FIXES, folder / "fixes.csv", noise=2)
    for count in ROWS:
        table = letters(data, count, folder / f"{count}.csv")
        first, second = folder / f"fit-{count}", folder / f"fix-{count}"
        flags = "--target", "letter", "--model", "mlp", "--epochs", 10
        yield count, "rows", ("fit", table, *flags, "--out", first)
        yield count, "rows", ("fix", first, "--learn", fixes, "--out", second)
        yield count, "rows", ("verify", second)
        yield count, "rows", ("diff", first, second, table)
        yield count, "rows", ("predict", second, table)


def logs(data, folder):
    fixes = letters(data, FIXES, folder / "fixes.csv", noise=2)
    flags = "--target", "letter", "--model", "mlp", "--epochs", 10
    command("fit", letters(data, 2000, folder / "old.csv"), *flags, "--out", folder / "fit")
    header, rows = letters(data, LOGS[0], folder / "log.csv").read_text().split("\n", 1)
    for count in LOGS:
        with (folder / "log.csv").open("w") as file:
            file.writelines([f"{header}\n", *[rows] * (count // LOGS[0])])
        files = "--learn", fixes, "--traffic", folder / "log.csv"
        yield count, "rows of a log", ("fix", folder / "fit", *files, "--out", folder / f"{count}")


def main():
    parser = arguments(__doc__, seeds=0)
    parser.add_argument("--only", choices=("tables", "logs"))
    args = parser.parse_args()
    table = Table("input", "command", "peak memory", "time")
    for cases in (tables, logs):
        if args.only in (None, cases.__name__):
            with tempfile.TemporaryDirectory() as folder:
                for count, unit, words in cases(args.data, Path(folder)):
                    _, seconds, peak = command(*words)
                    table.row(f"{count:,} {unit}", words[0], f"{peak:.1f} GB", f"{seconds:.0f} s")


if __name__ == "__main__":
    main()
