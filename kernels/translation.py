"""Turns a call's programs into Triton functions, which the kernels inline.

Each instruction becomes a line of source, and equal sources share one function and so one compiled
kernel. Most numbers stay out of the source, so a new offset or temperature compiles nothing.
"""

import hashlib
import linecache
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from sdpa._core.problem import Problem
from sdpa._core.programs.format import INDICES, NONE, Op, Program
from sdpa._kernels import instructions
from sdpa._kernels.capture_gradients import add_to_capture_gradient
from sdpa._kernels.operands import CaptureKind, OperandLayout, kind_of, literal, pack
from sdpa._kernels.widths import integer_widths, signed_bits
from sdpa._ops.checks import Programs

_EXPRESSIONS = {
    Op.DETACH: "{0}",
    Op.WHERE: "tl.where({0}, {1}, {2})",
    Op.ADD: "{0} + {1}",
    Op.SUB: "{0} - {1}",
    Op.MUL: "{0} * {1}",
    Op.MIN: "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    Op.MAX: "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    Op.ABS: "tl.abs({0})",
    Op.EQ: "{0} == {1}",
    Op.LT: "{0} < {1}",
    Op.LE: "{0} <= {1}",
    Op.AND: "{0} & {1}",
    Op.OR: "{0} | {1}",
    Op.XOR: "{0} ^ {1}",
    Op.NOT: "~{0}",
    Op.FLOOR_DIV: "instructions.floor_divide({0}, {1})",
    Op.REMAINDER: "{0} - instructions.floor_divide({0}, {1}) * {1}",
    Op.SHIFT_LEFT: "instructions.shift_left({0}, {1})",
    Op.SHIFT_RIGHT: "instructions.shift_right({0}, {1})",
    Op.DIV: "{0} / {1}",
    Op.POW: "libdevice.pow(*tl.broadcast({0}, {1}))",
    Op.FMOD: "libdevice.fmod(*tl.broadcast({0}, {1}))",
    Op.ATAN2: "libdevice.atan2(*tl.broadcast({0}, {1}))",
    Op.FLOOR: "tl.floor({0})",
    Op.ROUND: "libdevice.nearbyint({0})",
    Op.SQRT: "tl.sqrt({0})",
    Op.EXP: "tl.exp({0})",
    Op.EXP2: "tl.exp2({0})",
    Op.EXPM1: "libdevice.expm1({0})",
    Op.LOG: "tl.log({0})",
    Op.LOG2: "tl.log2({0})",
    Op.LOG1P: "libdevice.log1p({0})",
    Op.TANH: "libdevice.tanh({0})",
    Op.SIGMOID: "1 / (1 + tl.exp(-{0}))",
    Op.ERF: "tl.erf({0})",
    Op.SIN: "tl.sin({0})",
    Op.COS: "tl.cos({0})",
}
# In float32 the forms above are approximate. That is lost in a score's own rounding, but
# `(row / 3).floor()` must be exact.
_CORRECTLY_ROUNDED = {Op.DIV: "tl.div_rn({0}, {1})", Op.SQRT: "tl.sqrt_rn({0})"}
# These are many times cheaper when the compiler knows their second operand.
_WANT_A_LITERAL = (Op.FLOOR_DIV, Op.REMAINDER, Op.SHIFT_LEFT, Op.SHIFT_RIGHT)
_HALVES = (torch.float16, torch.bfloat16)
_INDICES = "batch, head, row, key"


class Translation(NamedTuple):
    """The fields of `Call` that come from programs."""

    operands: tuple[Any, ...] | None = None
    score_mod: triton.JITFunction | None = None
    mask_mod: triton.JITFunction | None = None
    score_mod_gradient: triton.JITFunction | None = None


_NO_TRANSLATION = Translation()


class _Setting(NamedTuple):
    """All that a translation needs to know about the rest of the call."""

    index_widths: tuple[int, ...]
    integers: tuple[int, ...]
    captures: tuple[CaptureKind, ...]


def translate(problem: Problem, programs: Programs) -> Translation:
    functions = problem.functions
    if functions is None:
        return _NO_TRANSLATION
    widths = tuple(map(signed_bits, (*problem.query.shape[:3], problem.key.shape[2])))
    setting = _Setting(widths, tuple(functions.integers), tuple(map(kind_of, functions.captures)))
    translation, words = _translate(programs, setting)
    return translation._replace(operands=pack(functions.captures, words))


@lru_cache(maxsize=256)
def _translate(programs: Programs, setting: _Setting) -> tuple[Translation, tuple[int, ...]]:
    layout = OperandLayout(setting.captures)
    writers = _Writer.score_mod, _Writer.mask_mod, _Writer.score_mod_gradient
    functions = [
        None
        if program is None
        else _define(write.__name__, write(_Writer(program, setting, layout)))
        for program, write in zip(programs, writers, strict=True)
    ]
    return Translation(None, *functions), tuple(layout.words)


@cache
def _define(role: str, parameters_and_body: str) -> triton.JITFunction:
    name = f"{role}_{hashlib.sha256(parameters_and_body.encode()).hexdigest()[:16]}"
    source, file = f"def {name}{parameters_and_body}\n", f"<sdpa {name}>"
    # Triton reads a function's source through `inspect`, which looks here before it opens a file.
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope = {
        "__name__": __name__,
        "tl": tl,
        "libdevice": libdevice,
        "instructions": instructions,
        "add_to_capture_gradient": add_to_capture_gradient,
    }
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[name])


class _Writer:
    """Writes one checked program. Nothing of the caller's enters the source but integers.

    Instruction `n` leaves its value in `v<n>`. A place leaves its last index there, and whether all
    its indices are in range in `fits<n>`. Each value has only the tile's axes that it depends on.
    """

    def __init__(self, program: Program, setting: _Setting, layout: OperandLayout) -> None:
        self._program, self._integers, self._layout = program, setting.integers, layout
        self._widths = integer_widths(program, setting.index_widths, setting.integers)
        self._literals = {each.b for each in program.instructions if each.op in _WANT_A_LITERAL}
        self._from_score: set[int] = set()
        self._lines: list[str] = []
        for at, (op, *_) in enumerate(program.instructions):
            operands = program.instructions[at].operands
            if op in (Op.SCORE, Op.GRAD) or not self._from_score.isdisjoint(operands):
                self._from_score.add(at)
            self._lines += self._statements(at)

    def score_mod(self) -> str:
        _, result, fault = self._program
        score = f"v{result}" if fault == NONE else f'tl.where(v{fault}, float("nan"), v{result})'
        return self._function("score, ", f"tl.broadcast_to({score}, score.shape)")

    def mask_mod(self) -> str:
        _, result, fault = self._program
        return self._function("", f"v{result}, {_truth(False) if fault == NONE else f'v{fault}'}")

    def score_mod_gradient(self) -> str:
        """Only the scores that are `live` contribute. Without `cells`, captures get nothing."""
        result = f"tl.where(live, v{self._program.result}, 0.0)"
        return self._function("cells, live, score, grad, ", result)

    def _function(self, parameters: str, result: str) -> str:
        head = f"(operands, {parameters}{_INDICES}):"
        return "\n    ".join([head, *self._lines, f"return {result}"])

    def _statements(self, at: int) -> list[str]:
        op, _, a, b, _ = self._program.instructions[at]
        match op:
            case Op.CAPTURE:
                return [f"fits{at} = {_truth(True)}"]
            case Op.INDEX:
                capture = self._program.capture_at(at)
                size, index = self._layout.size(capture, len(self._indices(a))), f"v{b}"
                # Left alone, `row` and `key` are seen to be contiguous, and loads are vectorised.
                if self._program.instructions[b].op not in INDICES:
                    index = f"instructions.from_end_if_negative({index}, {size})"
                return [
                    f"v{at} = {index}",
                    f"fits{at} = fits{a} & (v{at} >= 0) & (v{at} < {size})",
                    f"v{at} = v{at}.to({self._layout.captures[capture].offset_dtype})",
                ]
            case Op.ACCUMULATE:
                capture, offset = self._program.capture_at(a), "0"
                for dim, index in enumerate(self._indices(a)):
                    offset = f"({offset} * {self._layout.size(capture, dim)} + {index})"
                which = sorted(self._program.accumulated()).index(capture)
                arguments = f"cells, {which}, {offset}, fits{a}, tl.where(live, v{b}, 0.0)"
                return ["if cells is not None:", f"    add_to_capture_gradient({arguments})"]
        return [f"v{at} = {self._expression(at)}"]

    def _expression(self, at: int) -> str:
        instruction = self._program.instructions[at]
        op, dtype, a = instruction[:3]
        match op:
            case Op.SCORE | Op.GRAD | Op.BATCH | Op.HEAD | Op.ROW | Op.KEY:
                return f"{op.name.lower()}.to({self._dtype(at)})"
            case Op.CONSTANT if dtype == torch.bool:
                return _truth(bool(a))
            case Op.CONSTANT if at in self._literals or instruction.constant in (-1, 0, 1):
                return literal(instruction.constant, self._dtype(at))
            case Op.CONSTANT | Op.INTEGER:
                number = self._integers[a] if op == Op.INTEGER else instruction.constant
                return self._layout.number(number, self._dtype(at))
            case Op.IN_RANGE:
                return f"fits{a}"
            case Op.LOAD:
                return self._load(a) + (" != 0" if dtype == torch.bool else "")
            case Op.CAST:
                return self._cast(at)
        return self._arithmetic(at)

    def _load(self, place: int) -> str:
        capture = self._program.capture_at(place)
        steps = [
            f"{index} * {self._layout.stride(capture, dim)}"
            for dim, index in enumerate(self._indices(place))
        ]
        offset = " + ".join(steps) or "0"
        return f"tl.load({self._layout.data(capture)} + ({offset}), fits{place}, other=0)"

    def _cast(self, at: int) -> str:
        _, target, a, *_ = self._program.instructions[at]
        source, value = self._program.instructions[a].dtype, f"v{a}"
        if source in _HALVES or target in _HALVES:
            value += ".to(tl.float32)"
        if target == torch.bool:
            return f"{value} != 0"
        if source.is_floating_point and not target.is_floating_point:
            value = f"instructions.truncate({value})"
        return f"{value}.to({self._dtype(at)})"

    def _arithmetic(self, at: int) -> str:
        listed = self._program.instructions
        op, dtype, operands = listed[at].op, listed[at].dtype, listed[at].operands
        form = _EXPRESSIONS[op]
        if dtype == torch.float32 and at not in self._from_score:
            form = _CORRECTLY_ROUNDED.get(op, form)
        integers = [each for each in (at, *operands) if listed[each].dtype == torch.int64]
        if len({self._dtype(each) for each in integers}) <= 1:
            return form.format(*[f"v{each}" for each in operands])
        widened = [f"v{each}.to(tl.int64)" if each in integers else f"v{each}" for each in operands]
        return f"({form.format(*widened)}).to({self._dtype(at)})"

    def _indices(self, place: int) -> list[str]:
        op, _, outer, *_ = self._program.instructions[place]
        return [] if op == Op.CAPTURE else [*self._indices(outer), f"v{place}"]

    def _dtype(self, at: int) -> str:
        dtype = self._program.instructions[at].dtype
        if dtype == torch.int64 and self._widths[at] <= 32:
            return "tl.int32"
        return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch", "tl")


def _truth(value: bool) -> str:
    return f"tl.full((), {value}, tl.int1)"
