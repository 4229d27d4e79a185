"""The operators' schemas and their C++ reader, from the table in sdpa/_core/options.py."""

import math
import runpy
from dataclasses import MISSING
from pathlib import Path
from typing import Any

from gen.files import Source, fill

# By its path, because importing `sdpa` needs the extension that is being built.
_TABLE = Path(__file__).parents[1] / "sdpa" / "_core" / "options.py"
_CXX_TYPES = {
    "Tensor": "Tensor",
    "Tensor?": "OptionalTensor",
    "float": "double",
    "int": "int64_t",
    "SymInt": "int64_t",
    "bool": "bool",
}


def argument_headers(folder: Path) -> dict[Source, str]:
    """What csrc/bindings includes from `folder`."""
    table = runpy.run_path(str(_TABLE))
    arguments, options = table["ARGUMENTS"], table["OPTIONS"]
    text = fill(
        "arguments.h",
        schemas="\n".join(
            f'#define SDPA_{name.upper()} "{table[name]()}"'
            for name in table
            if name.endswith("_schema") and not name.startswith("_")
        ),
        members="\n".join(f"  {_member(each)};" for each in arguments),
        reads="\n".join(
            f"      stack.template take<{_CXX_TYPES[each.type]}>()," for each in arguments
        ),
        bits="\n".join(
            f"  {_bit(each)} = Options{{1}} << {at}," for at, each in enumerate(options)
        ),
        names=", ".join(f'"{each.name}"' for each in options),
        given="\n".join(f"  if ({_is_given(each)}) options |= {_bit(each)};" for each in options),
        checks="\n".join(f"  {_check(each)};" for each in options if each.bounds),
    )
    return {Source(folder / "arguments.h"): text}


def _member(argument: Any) -> str:
    declared = f"{_CXX_TYPES[argument.type]} {argument.name}"
    if argument.default is MISSING:
        return declared if argument.is_tensor else f"{declared}{{}}"
    return f"{declared} = {_literal(argument.default)}"


def _bit(option: Any) -> str:
    return f"k{option.name.title().replace('_', '')}"


def _is_given(option: Any) -> str:
    return f"given.{option.name} != {_literal(option.default)}"


def _check(option: Any) -> str:
    least, most = map(_literal, option.bounds)
    name = option.name
    return f'check_between<{_CXX_TYPES[option.type]}>("{name}", given.{name}, {least}, {most})'


def _literal(value: object) -> str:
    if value is None:
        return "std::nullopt"
    return "DBL_MAX" if value == math.inf else str(value).lower()
