"""python -m gen --out DIR"""

import argparse
import platform
from pathlib import Path

from gen.render import generate
from gen.variants.cuda import Selection


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m gen", description="Write the kernels' instantiation files."
    )
    parser.add_argument("--out", type=Path, required=True, help="the folder to write them to")
    parser.add_argument(
        "--machine", default=platform.machine(), help="the CPU architecture (default: this one)"
    )
    arguments = parser.parse_args()
    try:
        sources = generate(arguments.out, arguments.machine, Selection())
    except OSError as error:
        parser.error(f"cannot write to --out {arguments.out}: {error}")
    print(f"{len(sources)} files in {arguments.out}")


if __name__ == "__main__":
    main()
