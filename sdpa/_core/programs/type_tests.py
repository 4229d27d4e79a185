"""Notices code that would treat a stand-in otherwise than a tensor, and never call an operation."""

import dis
from functools import lru_cache
from types import CodeType, FrameType

import torch

from sdpa._core.programs.builder import InexpressibleError

_APPLY_FUNCTION = torch.autograd.Function.apply.__code__


def check_asker(frame: FrameType, records_grad: bool) -> None:
    """`frame` asks for a stand-in's class. Our own code and torch's mostly know what to do."""
    code = frame.f_code
    if code is _APPLY_FUNCTION and records_grad:  # Its forward may only return its input.
        raise InexpressibleError("an autograd.Function")
    is_foreign = not frame.f_globals.get("__name__", "").startswith(("sdpa.", "torch."))
    if is_foreign and frame.f_lineno in _lines_with_isinstance(code):
        raise InexpressibleError("isinstance of a traced value")


@lru_cache(maxsize=256)
def _lines_with_isinstance(code: CodeType) -> set[int | None]:
    offsets = {each.offset for each in dis.get_instructions(code) if each.argval == "isinstance"}
    return {line for start, end, line in code.co_lines() if offsets & set(range(start, end))}
