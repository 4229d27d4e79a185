"""`python -m sdpa run`: an unchanged program, activated, then a table of its attention calls."""

import atexit
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from multiprocessing import spawn

from sdpa._core import tally
from sdpa._routing.activate import activate

# What the program's imports need. It is called before them, also in processes that are spawned.
Preparation = Callable[[], object]


def script(path: str, arguments: Sequence[str], preparation: Preparation | None) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    _start(path, arguments, preparation)
    runpy.run_path(path, run_name="__main__")


def module(name: str, arguments: Sequence[str], preparation: Preparation | None) -> None:
    # Looking for more than the outermost package would run the program's code too early.
    package = name.partition(".")[0]
    if not package or find_spec(package) is None:
        sys.exit(f"python -m sdpa run: no module named {name!r}")
    _start(name, arguments, preparation)
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _start(program: str, arguments: Sequence[str], preparation: Preparation | None) -> None:
    counts = tally.current = tally.Tally()
    # At exit, the table follows a traceback, the program's threads and its own exit handlers.
    atexit.register(_report, counts, os.getpid())
    activate()
    sys.argv = [program, *arguments]
    if preparation is not None:
        _prepare(preparation)


def _prepare(preparation: Preparation) -> None:
    """A spawned process unpickles its parent's settings, and then imports the program again."""
    preparation()
    settings = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: settings(name) | {"sdpa": _WhenUnpickled(preparation)}


class _WhenUnpickled:
    def __init__(self, preparation: Preparation) -> None:
        self._preparation = preparation

    def __reduce__(self) -> tuple[Callable[[Preparation], None], tuple[Preparation]]:
        return _prepare, (self._preparation,)


def _report(counts: tally.Tally, process_id: int) -> None:
    if os.getpid() != process_id:
        return
    if not sys.stdout.closed:
        sys.stdout.flush()
    sys.stderr.write(f"\n{counts.table()}\n")  # In one piece, since ranks share a terminal.
