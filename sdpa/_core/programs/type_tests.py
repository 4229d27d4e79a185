"""Notices code that would treat a stand-in otherwise than a tensor, and never call an operation."""

import dis
from functools import lru_cache
from types import CodeType, FrameType

from sdpa._core.programs.builder import Builder, InexpressibleError


def check_asker(frame: FrameType, builder: Builder) -> None:
    """`frame` asks for a stand-in's class. The tracer and torch mostly know what to do."""
    module = frame.f_globals.get("__name__", "")
    is_foreign = not module.startswith(("sdpa.", "torch."))
    if is_foreign and frame.f_lineno in _lines_with_isinstance(frame.f_code):
        raise InexpressibleError("isinstance of a traced value")
    # `Function.apply` asks from its own frame, or from its caller's where torch has it in C++.
    may_apply = is_foreign or module in ("torch.autograd.function", "sdpa._compat.lifting")
    if may_apply and builder.records_grad:
        builder.open_questions.append((frame, frame.f_lasti))


def answer_questions(builder: Builder) -> None:
    """The calls that are still under way asked only to find that we take their operation."""
    builder.open_questions = [
        (frame, place) for frame, place in builder.open_questions if frame.f_lasti != place
    ]


def check_answered(builder: Builder) -> None:
    """An `autograd.Function` whose forward only returns its input leaves no other trace."""
    if builder.open_questions:
        builder.open_questions.clear()  # They would keep the frames, and their tensors, alive.
        raise InexpressibleError("an autograd.Function")


@lru_cache(maxsize=256)
def _lines_with_isinstance(code: CodeType) -> set[int | None]:
    offsets = {each.offset for each in dis.get_instructions(code) if each.argval == "isinstance"}
    return {line for start, end, line in code.co_lines() if offsets & set(range(start, end))}
