"""Run the commands that the docs name, and put what they print in place of the old figures.

A block starts with a line ``<!-- run: COMMAND -->`` and ends with ``<!-- end -->``. ``DATA`` in a
command is the data folder, and ``SCRATCH`` an empty one. Pictures in ``PICTURES`` that a command
leaves there replace those of the docs.
"""

import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from common import arguments, timed

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"<!-- run: (.+?) -->\n.*?<!-- end -->", re.S)
PICTURES = {
    "errors-16-of-64.png": "control-errors.png",
    "trajectories-16-of-64.png": "control-trajectories.png",
    "regions-16-of-64.png": "control-regions.png",
    "reach.png": "reach.png",
    "review.png": "review.png",
    "edits.png": "edits.png",
    "landing.png": "control-landing.png",
    "lasa.png": "control-lasa.png",
    "unicycles.png": "control-unicycles.png",
}


def printed(command, data):
    with tempfile.TemporaryDirectory() as scratch:
        words = [w.replace("SCRATCH", scratch) for w in shlex.split(command)]
        words = [str(data.resolve()) if word == "DATA" else word for word in words]
        argv = [sys.executable, *(["-m", *words] if words[0] == "pintune" else words[1:])]
        run = subprocess.run(argv, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
        for name in PICTURES.keys() & {path.name for path in Path(scratch).iterdir()}:
            shutil.copyfile(Path(scratch, name), ROOT / "docs" / "images" / PICTURES[name])
    text = "\n".join(line for line in run.stdout.splitlines() if scratch not in line).strip()
    return text if text.startswith("|") else f"```\n{text}\n```"


def main():
    parser = arguments(__doc__, seeds=0)
    parser.add_argument("only", nargs="*", help="run just the commands that match one of these")
    args = parser.parse_args()
    for page in sorted((ROOT / "docs").glob("*.md")):
        for command in BLOCK.findall(page.read_text("utf-8")):
            if not args.only or any(re.search(word, command) for word in args.only):
                figures, seconds = timed(printed, command, args.data)
                print(f"{seconds / 60:5.1f} min  {command}", flush=True)
                block = f"<!-- run: {command} -->\n\n{figures}\n\n<!-- end -->"
                text = page.read_text("utf-8")
                old = next(found[0] for found in BLOCK.finditer(text) if found[1] == command)
                page.write_text(text.replace(old, block), "utf-8")


if __name__ == "__main__":
    main()
