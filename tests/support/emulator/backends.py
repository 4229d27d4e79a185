"""The CUDA kernels' entries in the conformance suite."""

from functools import partial
from unittest import mock

import pytest
import torch

from sdpa._backends.cuda import CUDA
from tests.support.compare import BF16, F16
from tests.support.conformance.backend import Backend
from tests.support.emulator.build import needs_emulator
from tests.support.emulator.device import NAME, emulated
from tests.support.imagined_gpu import A10, A100


def _on_emulator(label, gpu, backwards, share):
    return Backend(
        label,
        NAME,
        dtypes=(F16, BF16),
        max_scores=4e6,
        setup=partial(emulated, gpu, backwards=backwards),
        marks=(needs_emulator,),
        share=share,
        excuse=" takes ",
    )


# Between them, the two take the tiles of sm_80 and sm_86, and both orders of running warps.
BACKENDS = [
    _on_emulator("cuda-emulated-sm80", A100, backwards=False, share=1.0),
    _on_emulator("cuda-emulated-sm86", A10, backwards=True, share=0.3),
]
if torch.cuda.is_available():
    is_missing = isinstance(CUDA.contents, str)
    built = pytest.mark.skipif(is_missing, reason=f"the CUDA backend {CUDA.contents}")
    # With the self-check taken as passed, a faulty kernel fails with its own errors.
    trusted = partial(mock.patch.dict, CUDA.faults, {torch.device("cuda", 0): None})
    BACKENDS.append(
        Backend("cuda", NAME, "cuda", CUDA.dtypes, setup=trusted, marks=(built,), excuse=" takes ")
    )
