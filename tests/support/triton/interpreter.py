"""Runs the Triton backend on CPU tensors, in Triton's own interpreter.

`TRITON_INTERPRET=1` would hold for the whole process and its children, so this reroutes launches
for the length of a `with` block instead. It also replaces the interpreter's bfloat16 casts and its
matrix product, stands NumPy in for the GPU makers' math libraries, and checks every address that a
kernel touches against the tensors it was given.
"""

import dataclasses
import warnings
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

from sdpa._backends.triton import TRITON
from sdpa._kernels import variants
from tests.support.imagined_gpu import A100, imagined_gpu
from tests.support.triton.known_types import keep_types

_interpreted = cache(InterpretedFunction)


def _elementwise(function):
    def on_tiles(first, *others):
        assert all(other.type == first.type for other in others)
        data = function(*[tile.handle.data for tile in (first, *others)])
        return tl.tensor(TensorHandle(data, first.dtype), first.type)

    return on_tiles


_MATH_LIBRARY = {
    **{name: _elementwise(getattr(np, name)) for name in ("fmod", "expm1", "log1p", "tanh")},
    "pow": _elementwise(np.power),
    "atan2": _elementwise(np.arctan2),
    "nearbyint": _elementwise(np.rint),
}


def _tensors_in(argument):
    if isinstance(argument, torch.Tensor):
        yield argument
    elif isinstance(argument, tuple):
        for item in argument:
            yield from _tensors_in(item)


def _byte_span(tensor):
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum((size - 1) * stride for size, stride in steps)
    return tensor.data_ptr(), tensor.data_ptr() + last * tensor.element_size()


def _widen(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return TensorHandle(handle.data.astype(np.float32, order="C"), tl.float32)
    bits = handle.data.astype(np.uint32, order="C") << 16
    return TensorHandle(bits.view(np.float32), tl.float32)


class _Builder(InterpreterBuilder):
    spans = ()  # The first and last address of each of the running kernel's tensors.

    def _check(self, pointers, mask):
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if used.size:
            low, high = int(used.min()), int(used.max())
            is_inside = any(first <= low and high <= last for first, last in self.spans)
            assert is_inside, "a kernel reached outside its tensors"

    def create_masked_load(self, pointers, mask, *rest, **options):
        self._check(pointers, mask)
        return InterpreterBuilder.create_masked_load(self, pointers, mask, *rest, **options)

    def create_masked_store(self, pointers, value, mask, *rest):
        self._check(pointers, mask)
        return InterpreterBuilder.create_masked_store(self, pointers, value, mask, *rest)

    def create_atomic_rmw(self, operation, pointers, value, mask, *rest):
        self._check(pointers, mask)
        return InterpreterBuilder.create_atomic_rmw(self, operation, pointers, value, mask, *rest)

    def binary_op(self, left, right, operation):
        # Triton gives a comparison its operands' type here, and a broadcast would convert it.
        result = InterpreterBuilder.binary_op(self, left, right, operation)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    def create_dot(self, left, right, start, *options):
        # As on a GPU, and unlike in a float32 BLAS, an element does not depend on its tile's shape.
        left, right = (_widen(tile).data.astype(np.float64) for tile in (left, right))
        return TensorHandle((left @ right + start.data).astype(np.float32), tl.float32)

    def cast_impl(self, source, dtype):
        if source.dtype.scalar == tl.bfloat16:
            source = _widen(source)
        if dtype.scalar != tl.bfloat16:
            return InterpreterBuilder.cast_impl(self, source, dtype)
        rounded = torch.from_numpy(_widen(source).data).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _launch(kernel, *arguments, **options):
    _Builder.spans = [_byte_span(tensor) for tensor in _tensors_in(arguments) if tensor.numel()]
    library_patches = interpreter._patch_lang(tl.standard.max.fn)  # For `tl.max` and its kin.
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All-NaN")
            return _interpreted(kernel.fn).run(*arguments, **options)
    finally:
        library_patches.restore()


def _launch_uncompiled(kernel, programs, *arguments, **options):
    kernel[(programs,)](*arguments, **options)


def _call(function, *arguments, **options):
    return _interpreted(function.fn).rewrite()(*arguments, **options)


@contextmanager
def interpreted(gpu=A100, **state):
    builder = interpreter.interpreter_builder
    # Only a debug run reads the overflow checks, which cost several operations each.
    unchecked = dataclasses.replace(builder.options, sanitize_overflow=False)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(JITFunction, run=_launch, __call__=_call))
        stack.enter_context(mock.patch.object(variants, "launch", _launch_uncompiled))
        stack.enter_context(mock.patch.multiple(libdevice, **_MATH_LIBRARY))
        stack.enter_context(mock.patch.object(builder, "options", unchecked))
        keep_types(stack)
        stack.callback(setattr, builder, "__class__", InterpreterBuilder)
        builder.__class__ = _Builder
        yield stack.enter_context(imagined_gpu(TRITON, gpu, **state))
