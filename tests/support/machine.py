"""Switches for the process-wide state that decides how a CPU kernel runs."""

from contextlib import contextmanager
from importlib import import_module

import torch


def _extension():
    return import_module("sdpa._C")  # Late, so that tests of gen/ and the oracle need no build.


def cpu_isas():
    return _extension().cpu_isas()


@contextmanager
def cpu_isa(name):
    before = _extension().cpu_isa()
    _extension().select_cpu_isa(name)
    try:
        yield
    finally:
        _extension().select_cpu_isa(before)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
