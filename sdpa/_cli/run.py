"""`python -m sdpa run`: an unchanged script, activated, then a table of its attention calls."""

import atexit
import os
import runpy
import sys
from collections.abc import Sequence

from sdpa._core import tally
from sdpa._routing.activate import activate


def main(script: str, arguments: Sequence[str]) -> None:
    counts = tally.current = tally.Tally()
    # At exit, the table follows a traceback, the script's threads and its own exit handlers.
    atexit.register(_report, counts, os.getpid())
    activate()
    sys.argv = [script, *arguments]
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    runpy.run_path(script, run_name="__main__")


def _report(counts: tally.Tally, process_id: int) -> None:
    if os.getpid() != process_id:
        return
    if not sys.stdout.closed:
        sys.stdout.flush()
    print(f"\n{counts.table()}", file=sys.stderr)
