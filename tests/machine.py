"""Switches for the process-wide state that decides how a CPU kernel runs."""

from contextlib import contextmanager
from importlib import import_module

import torch


def _ops():
    import_module("sdpa")  # Late, so that tests of gen/ and the oracle need no build.
    return torch.ops.sdpa


def cpu_isas():
    return list(_ops().cpu_isas())


@contextmanager
def cpu_isa(name):
    before = _ops().cpu_isa()
    _ops().select_cpu_isa(name)
    try:
        yield
    finally:
        _ops().select_cpu_isa(before)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
