"""What a backend is, and what those that run our kernels share."""

from abc import ABC, abstractmethod
from importlib import import_module

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from sdpa._compat.imports import run_while_tracing
from sdpa._core.dropout import ensure_seed
from sdpa._core.layout import in_order_of
from sdpa._core.normalise import pad_head_dims
from sdpa._core.problem import Problem, Result
from sdpa._ops.pair import call_forward

# The last two stand for plain tensors while tracing.
_PLAIN_TYPES = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)


def _is_sharded(tensor: Tensor) -> bool:
    # By name, because importing DTensor is slow, and some builds of torch have none.
    return type(tensor).__name__ == "DTensor" and _load_sharding_rules()


@run_while_tracing
def _load_sharding_rules() -> bool:
    import_module("sdpa.distributed._dtensor.rules")
    return True


class Backend(ABC):
    """Both methods get a normalised problem."""

    name: str

    @abstractmethod
    def why_not(self, problem: Problem) -> str | None:
        """Why this backend cannot serve `problem`, or None if it can."""

    @abstractmethod
    def run(self, problem: Problem) -> Result: ...


class KernelBackend(Backend):
    """Runs an operator that `register_op_pair` has seen. A subclass adds its own limits."""

    # The head dims that the kernels take, rising. Others are padded. None is any.
    head_dims: tuple[int, ...] | None = None
    # Whether the kernels need the value dim to equal the key dim. The smaller is then padded.
    equal_head_dims = False

    def __init__(self, name: str, forward: OpOverload) -> None:
        self.name = name
        self.forward = forward

    def why_not(self, problem: Problem) -> str | None:
        for tensor in (problem.query, problem.key, problem.value, problem.mask, problem.sinks):
            if tensor is not None and type(tensor) not in _PLAIN_TYPES and not _is_sharded(tensor):
                return f"takes no tensor subclass, got {type(tensor).__name__}"
        if problem.is_nested():
            return "takes no nested tensors"
        slopes = problem.alibi_slopes
        if slopes is not None and slopes.requires_grad and torch.is_grad_enabled():
            return "has no gradient for alibi_slopes"
        is_indirect = problem.block_table is not None or problem.cache_index is not None
        if is_indirect and problem.needs_grad():
            return "has no gradients with block_table or cache_index"
        if self.head_dims is not None:
            dim = max(problem.key.shape[3], problem.value.shape[3])
            if dim > self.head_dims[-1]:
                return f"takes head dims up to {self.head_dims[-1]}, got {dim}"
        return None

    def run(self, problem: Problem) -> Result:
        if problem.dropout_p:
            ensure_seed(problem)
        if self.head_dims is None:
            out, row_max, row_sum = call_forward(self.forward, problem)
        else:
            out, row_max, row_sum = self._call_padded(problem)
        return out, row_max + row_sum.log() if problem.return_lse else None

    def padded_dims(self, problem: Problem) -> list[int]:
        """The key dim and value dim at which the kernels take `problem`."""
        dims = [problem.key.shape[3], problem.value.shape[3]]
        if self.head_dims is None:
            return dims
        needed = [max(dims)] * 2 if self.equal_head_dims else dims
        return [min([size for size in self.head_dims if size >= need]) for need in needed]

    def _call_padded(self, problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
        query, dim, value_dim = problem.query, problem.key.shape[3], problem.value.shape[3]
        padded = self.padded_dims(problem)
        if padded == [dim, value_dim]:
            return call_forward(self.forward, problem)
        pad_head_dims(problem, *padded)
        out, row_max, row_sum = call_forward(self.forward, problem)
        return in_order_of(query, out[..., :value_dim]), row_max, row_sum
