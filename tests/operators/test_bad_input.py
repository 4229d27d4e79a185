"""Operators called directly refuse bad input by name, before a kernel can read out of bounds."""

import subprocess
import sys

import pytest
import torch

from sdpa import _C
from tests.support.bad_arguments import (
    FAULTS,
    PACKED,
    SAVED_FAULTS,
    valid_arguments,
    valid_saved_arguments,
)


def each(faults):
    return [
        pytest.param(name, others | {name: value}, id=name)
        for name, values, others in faults
        for value in values
    ]


def test_the_calls_that_the_faults_spoil_are_valid():
    out, *_ = torch.ops.sdpa.attention_forward(**valid_arguments() | PACKED)
    grad_query, *_ = torch.ops.sdpa.attention_backward(
        **valid_arguments() | valid_saved_arguments()
    )
    assert (out.shape, grad_query.shape) == ((1, 4, 5, 8), (2, 4, 5, 8))


@pytest.mark.parametrize(("name", "fault"), each(FAULTS))
def test_forward(name, fault):
    with pytest.raises(RuntimeError, match=name):
        torch.ops.sdpa.attention_forward(**valid_arguments() | fault)


@pytest.mark.parametrize(("name", "fault"), each(FAULTS + SAVED_FAULTS))
def test_backward(name, fault):
    with pytest.raises(RuntimeError, match=name):
        torch.ops.sdpa.attention_backward(**valid_arguments() | valid_saved_arguments() | fault)


# FSDP leaves a sharded parameter like this. In its own process, since the fault is a crash.
FREED_STORAGE = """
import pytest, torch, sdpa
for size in (0, 16):
    query, key = torch.ones(1, 1, 4, 8), torch.ones(1, 1, 4, 8)
    key.untyped_storage().resize_(size)
    with pytest.raises(RuntimeError, match="key"):
        torch.ops.sdpa.attention_forward(query, key, query, 1.0)
"""


def test_tensor_that_outgrows_its_storage(request):
    command = [sys.executable, "-c", FREED_STORAGE]
    assert subprocess.run(command, cwd=request.config.rootpath).returncode == 0


def test_unknown_instruction_set():
    before = _C.cpu_isa()
    with pytest.raises(RuntimeError, match="mmx"):
        _C.select_cpu_isa("mmx")
    assert _C.cpu_isa() == before
