"""Run a command until it ends, or until standard input does.

The pipe closes however pintune ends, so not even a kill leaves a server behind.
"""

import os
import signal
import subprocess
import sys
import threading


def main() -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        child.kill()

    threading.Thread(target=watch, daemon=True).start()
    try:
        return child.wait()
    finally:
        child.kill()


if __name__ == "__main__":
    sys.exit(main())
