"""What the backends share that run a pair of our operators."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from sdpa._backends.base import Backend
from sdpa._compat.compiler import TRACING_TYPES, run_while_tracing
from sdpa._core.broadcasts import pad_columns
from sdpa._core.dropout import ensure_seed
from sdpa._core.layout import in_order_of
from sdpa._core.options import DIFFERENTIABLE
from sdpa._core.problem import Problem, Result
from sdpa._core.softmax import Softmax, Upstream
from sdpa._ops.autograd import call_forward
from sdpa._ops.pair import FlexOperatorPair, OperatorPair

PLAIN_TYPES = (Tensor, torch.nn.Parameter, *TRACING_TYPES)

# The tensor subclasses that the operators take, by name, and what registers their rules. A higher
# layer fills this in, and pays for importing a subclass only once a call holds one.
SUBCLASS_RULES: dict[str, Callable[[], object]] = {}


class KernelBackend(Backend):
    # The head dims that the kernels take, rising. Others are padded. None is any.
    head_dims: tuple[int, ...] | None = None
    # Whether the kernels need the value dim to equal the key dim. The smaller is then padded.
    equal_head_dims = False
    # They serve calls with a `score_mod` or a `block_mask`, if the backend lists those.
    flex_operators: FlexOperatorPair

    def __init__(self, name: str, options: tuple[str, ...], operators: OperatorPair) -> None:
        super().__init__(name, options)
        self.operators = operators

    def limit(self, problem: Problem, is_forced: bool) -> str | None:
        for name in DIFFERENTIABLE:
            tensor = getattr(problem, name)
            if not (
                tensor is None or type(tensor) in PLAIN_TYPES or _load_rules(type(tensor).__name__)
            ):
                return f"takes no tensor subclass, got {type(tensor).__name__}"
        if problem.is_nested():
            return "takes no nested tensors"
        if problem.inexpressible is not None:
            return f"cannot express {problem.inexpressible}"
        if problem.functions is not None:
            for tensor in (problem.query, problem.key, problem.value, *problem.functions.tensors()):
                if not (tensor is None or type(tensor) in PLAIN_TYPES):
                    return f"takes no tensor subclass with functions, got {type(tensor).__name__}"
        if self.head_dims is not None:
            dim = max(problem.key.shape[3], problem.value.shape[3])
            if dim > self.head_dims[-1]:
                return f"takes head dims up to {self.head_dims[-1]}, got {dim}"
        return None

    def run(self, problem: Problem) -> Result:
        out, row_max, row_sum = self._call(problem)
        if problem.is_indirect() and problem.needs_grad():
            out = out.clone()  # Such a call's result may be changed in place.
        return out, row_max + row_sum.log() if problem.return_lse else None

    def forward(self, problem: Problem) -> Softmax:
        return Softmax(*self._call(problem))

    def backward(
        self, problem: Problem, upstream: Upstream, needs_mask_grad: bool = False
    ) -> list[Tensor]:
        padded = self._padded(problem)
        grad_out, grad_lse, out, row_max, row_sum = upstream
        grad_out, out = (pad_columns(each, padded.value.shape[3]) for each in (grad_out, out))
        upstream = Upstream(grad_out, grad_lse, out, row_max.contiguous(), row_sum.contiguous())
        *grads, grad_mask, _ = self.operators.run_backward(padded, upstream, needs_mask_grad)
        inputs = (problem.query, problem.key, problem.value)
        grads = [grad[..., : tensor.shape[3]] for grad, tensor in zip(grads, inputs, strict=True)]
        return [*grads, grad_mask] if needs_mask_grad else grads

    def operators_for(self, problem: Problem) -> OperatorPair:
        return self.operators if problem.functions is None else self.flex_operators

    def pads(self, problem: Problem) -> bool:
        return self._padded_dims(problem) != [problem.key.shape[3], problem.value.shape[3]]

    def _call(self, problem: Problem) -> tuple[Tensor, ...]:
        if problem.dropout_p:
            ensure_seed(problem)
        operators = self.operators_for(problem)
        if self.head_dims is None or not self.pads(problem):
            return call_forward(operators, problem)
        out, row_max, row_sum = call_forward(operators, self._padded(problem))
        return in_order_of(problem.query, out[..., : problem.value.shape[3]]), row_max, row_sum

    def _padded_dims(self, problem: Problem) -> list[int]:
        """The key dim and value dim at which the kernels take `problem`."""
        dims = [problem.key.shape[3], problem.value.shape[3]]
        if self.head_dims is None:
            return dims
        needed = [max(dims)] * 2 if self.equal_head_dims else dims
        return [min([size for size in self.head_dims if size >= need]) for need in needed]

    def _padded(self, problem: Problem) -> Problem:
        """Zeros change no score, and only add columns to the output."""
        dim, value_dim = self._padded_dims(problem)
        query, key = pad_columns(problem.query, dim), pad_columns(problem.key, dim)
        return replace(problem, query=query, key=key, value=pad_columns(problem.value, value_dim))


@run_while_tracing
def _load_rules(subclass: str) -> bool:
    """Whether the operators take tensors of this type."""
    load = SUBCLASS_RULES.get(subclass)
    if load is not None:
        load()
    return load is not None
