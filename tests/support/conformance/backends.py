"""The backends that the conformance suite runs on. A new backend is one more `Backend` here."""

from functools import partial
from unittest import mock

import pytest
import torch

from sdpa._backends.triton import TRITON
from tests.support import machine
from tests.support.compare import BF16, F16, F32
from tests.support.conformance.backend import Backend
from tests.support.emulator.backends import BACKENDS as CUDA_BACKENDS
from tests.support.triton.candidates import MOST_CANDIDATES, interpreted_candidate
from tests.support.triton.optional import interpreted, needs_triton

BACKENDS = [
    *(
        Backend(f"cpu-{isa}", "cpu", complete=True, setup=partial(machine.cpu_isa, isa))
        for isa in machine.cpu_isas()
    ),
    Backend("reference", "reference", complete=True, marks=(pytest.mark.slow,)),
    *CUDA_BACKENDS,
    Backend(
        "triton-interpreter",
        "triton",
        dtypes=(F32, F16, BF16),
        max_length=200,
        setup=interpreted,
        marks=(needs_triton,),
        share=0.05,
        excuse="head dims up to 256",
    ),
    *(
        Backend(
            f"triton-candidate-{index}",
            "triton",
            dtypes=(F16, BF16),
            max_length=200,
            setup=partial(interpreted_candidate, index),
            marks=(needs_triton, pytest.mark.slow),
            share=0.05,
            excuse="head dims up to 256",
        )
        for index in range(1, MOST_CANDIDATES)
    ),
]
if torch.cuda.is_available():
    BACKENDS.append(
        Backend(
            "triton",
            "triton",
            "cuda",
            dtypes=(F16, BF16, F32),
            # With the self-check taken as passed, a faulty kernel fails with its own errors.
            setup=partial(mock.patch.dict, TRITON.faults, {torch.device("cuda", 0): None}),
            marks=(needs_triton,),
            share=0.1,  # Most cases compile kernels of their own, which takes seconds.
            excuse="head dims up to 256",
        )
    )
