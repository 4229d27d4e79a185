"""`python -m sdpa`."""

import argparse

from sdpa import _demo, _info


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m sdpa", description="Fused attention kernels.")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    commands.add_parser(
        "demo", help="compare accuracy and speed with PyTorch on model-shaped workloads"
    ).set_defaults(run=_demo.main)
    commands.add_parser("info", help="print versions, instruction sets and backends").set_defaults(
        run=_info.main
    )
    parser.parse_args().run()


if __name__ == "__main__":
    main()
