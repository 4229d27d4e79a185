"""One way of running the conformance suite: a backend, its device and its budget."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import hypothesis
import pytest
import torch

import sdpa
from tests.support import inputs
from tests.support.compare import DTYPES


@dataclass(frozen=True, repr=False)
class Backend:
    label: str
    name: str  # What `sdpa.backend` calls it.
    device: str = "cpu"
    dtypes: tuple[torch.dtype, ...] = DTYPES
    max_scores: float = math.inf  # Batch x heads x rows x keys of the largest affordable call.
    max_length: int = 300  # Of the sequences in random problems.
    complete: bool = False  # It must serve every problem: a skip would be a failure.
    setup: Callable[[], AbstractContextManager] = nullcontext
    marks: tuple = ()
    share: float = 1.0  # Of each test's cases, those that run by default. The rest are slow.
    excuse: str = ""  # If it declines a problem, its reason must contain this.

    def __repr__(self):
        return self.label

    @contextmanager
    def forced(self):
        with self.setup(), sdpa.backend(self.name):
            yield

    def qkv(self, rows, keys, dim=16, dtype=None, **sizes):
        """Inputs on the CPU, by default in this backend's first dtype."""
        return inputs.qkv(rows, keys, dim, dtype or self.dtypes[0], **sizes)

    def exactly_multiplied(self, tensor):
        """Values that a weight of 1 reproduces. A GPU's three TF32 products lose the last bits."""
        on_tensor_cores = self.device == "cuda" and tensor.dtype == torch.float32
        return tensor.half().float() if on_tensor_cores else tensor

    def place(self, tensor):
        """`tensor` on this backend's device, with its strides, offset and gaps as they were."""
        if not isinstance(tensor, torch.Tensor) or tensor.device.type == self.device:
            return tensor
        storage = tensor.new_empty(0).set_(tensor.untyped_storage()).to(self.device)
        return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def require(self, query, key, value, **options):
        """Leave the test, or the Hypothesis example, unless this backend takes the problem."""
        if query.dtype not in self.dtypes:
            self._leave(f"not tested in {query.dtype}")
        if math.prod(query.shape[:-1]) * key.size(-2) > self.max_scores:
            self._leave("over its size budget")
        with self.may_decline():
            assert sdpa.explain(query, key, value, **options).backend == self.name

    @contextmanager
    def may_decline(self):
        """Leave the test if this backend declines a call in the block."""
        try:
            yield
        except RuntimeError as error:
            reason = str(error)
            if "cannot serve" not in reason or "self-check" in reason or self.excuse not in reason:
                raise
            self._leave(reason)

    def _leave(self, reason):
        assert not self.complete, f"{self.label} must serve every problem, but: {reason}"
        if hypothesis.currently_in_test_context():
            hypothesis.reject()
        pytest.skip(f"{self.label}: {reason}")
