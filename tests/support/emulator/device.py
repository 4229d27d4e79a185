"""The emulated GPU as a backend: the real `CudaBackend`, on operators that take CPU tensors."""

import ctypes
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from unittest import mock

import torch

from gen.variants.cuda import HEAD_DIMS
from sdpa._backends.cuda import Contents, CudaBackend
from sdpa._dispatch.ranking import BACKENDS
from sdpa._ops.registration import register_kernel_operators
from tests.support.compare import BF16, F16
from tests.support.emulator.build import operator_library
from tests.support.imagined_gpu import A100, imagined_gpu

NAME = "cuda"
_OPERATORS = ("attention_forward", "attention_backward")
_Hook = ctypes.CFUNCTYPE(None)


class _Settings(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("shared_bytes", "multiprocessors", "backwards")]


class _Counts(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int64)
        for name in ("launches", "blocks", "products", "matrix_loads", "bank_conflicts")
    ]


@cache
def _load():
    library = ctypes.CDLL(str(operator_library()))
    schemas = torch.library.Library("sdpa_emulated", "DEF")
    for name in _OPERATORS:
        schemas.define(str(getattr(torch.ops.sdpa, name).default._schema).removeprefix("sdpa::"))
    library.emulator_settings.restype = ctypes.POINTER(_Settings)
    library.emulator_counts.restype = ctypes.POINTER(_Counts)
    operators = register_kernel_operators("sdpa_emulated", "attention")
    return SimpleNamespace(
        schemas=schemas,
        library=library,
        settings=library.emulator_settings().contents,
        counts=library.emulator_counts().contents,
        backend=CudaBackend(NAME, operators, Contents((F16, BF16), HEAD_DIMS, (80,), ptx=80)),
    )


@contextmanager
def emulated(gpu=A100, *, backwards=False, multiprocessors=4, trusted=True):
    """Within this, `sdpa.backend("cuda")` is the emulator. Gives its running counts.

    It has `gpu`'s shared memory but few multiprocessors, so that small problems can fill it.
    `backwards` reverses the order in which blocks, warps and lanes run.
    """
    emulator = _load()
    settings, backend = emulator.settings, emulator.backend
    outer = _Settings.from_buffer_copy(settings)
    settings.__init__(gpu.shared_memory, multiprocessors, backwards)
    emulator.counts.__init__(0, 0, 0, 0, 0)
    try:
        with (
            imagined_gpu(backend, gpu, trusted=trusted),
            mock.patch.dict(BACKENDS, {NAME: backend}),
        ):
            yield emulator.counts
    finally:
        settings.__init__(outer.shared_bytes, outer.multiprocessors, outer.backwards)


@contextmanager
def unchecked(table, values):
    """Kernels see `values` in `table`, unknown to the host, as when the table lies on a GPU."""
    original, library = table.clone(), _load().library

    @_Hook
    def overwrite():
        table.numpy()[...] = values  # Through NumPy, so that autograd sees no change.

    library.emulator_after_checks(overwrite)
    try:
        yield
    finally:
        library.emulator_after_checks(None)
        table.numpy()[...] = original
