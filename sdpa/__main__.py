"""`python -m sdpa`."""

import argparse
import os
import sys

from sdpa._cli import demo, info, run
from sdpa.flash_attn import install_alias


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m sdpa", description="Fused attention kernels.")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    commands.add_parser(
        "demo", help="compare accuracy and speed with PyTorch on model-shaped workloads"
    ).set_defaults(run=demo.main)
    commands.add_parser("info", help="print versions, instruction sets and backends").set_defaults(
        run=info.main
    )
    running = commands.add_parser(
        "run",
        help="run a program activated, then list which backend served its calls",
        usage="%(prog)s [--flash-attn] (SCRIPT | -m MODULE) [ARGS ...]",
    )
    running.add_argument(
        "--flash-attn",
        action="store_true",
        help="let `import flash_attn` find sdpa.flash_attn, unless flash-attn is installed",
    )
    program = running.add_mutually_exclusive_group(required=True)
    program.add_argument(
        "script", metavar="SCRIPT", nargs="?", type=_existing_file, help="a Python file"
    )
    program.add_argument("-m", dest="module", help="a module, as for `python -m`")

    if sys.argv[1:2] != ["run"]:
        parser.parse_args().run()
        return
    own, arguments = _split_after_program(sys.argv[2:])
    options = running.parse_args(own)
    preparation = install_alias if options.flash_attn else None
    if options.module is None:
        run.script(options.script, arguments, preparation)
    else:
        run.module(options.module, arguments, preparation)


def _split_after_program(words: list[str]) -> tuple[list[str], list[str]]:
    """What follows the program's name is its own: argparse would take options out of it."""
    for at, word in enumerate(words, 1):
        if not word.startswith("-") or (word.startswith("-m") and word != "-m"):
            return words[:at], words[at:]
    return words, []


def _existing_file(path: str) -> str:
    if not os.path.isfile(path):
        raise argparse.ArgumentTypeError(f"must be an existing file, got {path!r}")
    return path


if __name__ == "__main__":
    main()
