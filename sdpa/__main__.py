"""`python -m sdpa`."""

import argparse
import os
import sys

from sdpa._cli import demo, info, run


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
        help="run a script activated, then list which backend served its calls",
        usage="%(prog)s SCRIPT [ARGS ...]",
    )
    running.add_argument("script", metavar="SCRIPT", type=_existing_file, help="a Python file")

    if sys.argv[1:2] == ["run"]:
        # What follows the script is its own: argparse would take a `--` out of it.
        run.main(running.parse_args(sys.argv[2:3]).script, sys.argv[3:])
    else:
        parser.parse_args().run()


def _existing_file(path: str) -> str:
    if not os.path.isfile(path):
        raise argparse.ArgumentTypeError(f"must be an existing file, got {path!r}")
    return path


if __name__ == "__main__":
    main()
