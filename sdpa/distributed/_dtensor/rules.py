"""Importing this teaches DTensor the attention operators of every kernel backend.

Shards of the batch or of the heads stay where they are, and each rank runs the operator on its own.
Any other placement is replicated first. The rule is a dispatch rule and not `register_sharding`,
which cannot give a shard its dropout offsets, and whose cache ignores some scalar arguments.

The rank stays inside operators: the compile cache, which ranks share, does not key on it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from sdpa._compat.operators import Operator
from sdpa._core.layout import in_order_of
from sdpa._core.options import BACKWARD_RESULTS, TENSORS
from sdpa._core.problem import Problem
from sdpa._ops.pair import split_backward_inputs
from sdpa._ops.registration import KERNEL_OPERATORS
from sdpa.distributed._communication.collectives import shard_op
from sdpa.distributed._dtensor.placed import PLACED

_BATCH, _HEADS = 0, 1

# Which dimensions of a tensor are the batch and the heads.
Axes = dict[int, int]
_BOTH: Axes = {_BATCH: 0, _HEADS: 1}
_ARGUMENT_AXES: dict[str, Axes] = {
    each.name: {
        axis: each.axes.index(name)
        for axis, name in ((_BATCH, "batch"), (_HEADS, "heads"))
        if name in each.axes
    }
    for each in TENSORS
}


class _Plan:
    """For each dimension of the mesh, whether it splits the batch, the heads or nothing."""

    def __init__(self, problem: Problem, tensors: Sequence[object]) -> None:
        self.problem = problem
        self.mesh = next(each for each in tensors if isinstance(each, DTensor)).device_mesh
        query = problem.query
        placements = query.placements if isinstance(query, DTensor) else [None] * self.mesh.ndim
        self.splits: list[int | None] = []
        for placement in placements:
            axis = placement.dim if type(placement) is Shard else None
            self.splits.append(axis if self._can_split(axis) else None)

    def run(self, op: Operator, placed_op: Operator, *leading: Any) -> list[Tensor]:
        """`op` on this rank's part of the problem."""
        problem = self.problem
        tensors = {
            name: self.local(getattr(problem, name), axes) for name, axes in _ARGUMENT_AXES.items()
        }
        arguments = (*leading, *replace(problem, **tensors).arguments())
        if not problem.dropout_p:
            return list(op(*arguments))
        groups = [
            [self._group_name(at) for at, split in enumerate(self.splits) if split == axis]
            for axis in (_BATCH, _HEADS)
        ]
        return list(placed_op(op.name(), *groups, *problem.query.shape[:2], *arguments))

    def local(self, tensor: Tensor | None, axes: Axes) -> Any:
        """This rank's part of `tensor`. A plain tensor counts as replicated."""
        if tensor is None:
            return None
        placements = self._placements(tensor, axes, Replicate())
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim)
        if list(tensor.placements) == placements:
            return tensor.to_local()
        if all(each.is_replicate() for each in tensor.placements):
            local = self._cut_evenly(tensor.to_local(), placements)
            if local is not None:
                return local
        return tensor.redistribute(placements=placements).to_local()

    def whole(self, local: Tensor, model: Tensor, axes: Axes) -> DTensor:
        """The result of `model`'s shape and strides. Ranks that share a part each hold a term."""
        if local.dim() == 4:
            local = in_order_of(model, local)
        placements = self._placements(model, axes, Partial())
        return DTensor.from_local(
            local, self.mesh, placements, shape=model.shape, stride=model.stride()
        )

    def _cut_evenly(self, tensor: Tensor, placements: Sequence[Placement]) -> Tensor | None:
        for at, placement in enumerate(placements):
            if isinstance(placement, Shard):
                parts = self.mesh.size(at)
                if tensor.shape[placement.dim] % parts != 0:
                    return None
                tensor = shard_op(tensor, placement.dim, False, self._group_name(at), parts)
        return tensor

    def _group_name(self, mesh_dim: int) -> str:
        return self.mesh.get_group(mesh_dim).group_name

    def _placements(self, tensor: Tensor, axes: Axes, if_shared: Placement) -> list[Placement]:
        placements: list[Placement] = []
        for axis in self.splits:
            if axis is None:
                placements.append(Replicate())
            elif axis in axes and tensor.shape[axes[axis]] != 1:
                placements.append(Shard(axes[axis]))
            else:
                placements.append(if_shared)
        return placements

    def _can_split(self, axis: int | None) -> bool:
        """Whether the next dimension of the mesh can split `axis` further."""
        problem = self.problem
        if axis not in (_BATCH, _HEADS) or problem.query.shape[axis] == 1:
            return False
        if axis == _BATCH:
            return not problem.has_sequences()
        parts = self.mesh.size(len(self.splits))
        for mesh_dim, earlier in enumerate(self.splits):
            parts *= self.mesh.size(mesh_dim) if earlier == _HEADS else 1
        heads = problem.query.shape[_HEADS]
        groups = (problem.key.shape[_HEADS], problem.value.shape[_HEADS])
        # A cut must not separate query heads from the key head that they read.
        return all(
            count % parts == 0 or count == heads or (count == 1 and heads >= parts)
            for count in groups
        )


def _forward(
    cls: type, op: Operator, types: Any, arguments: Any, kwargs: Any
) -> tuple[Tensor, ...]:
    plan = _Plan(Problem(*arguments), arguments)
    results = plan.run(op, PLACED.forward)
    models = op(*_on_meta(arguments))
    return tuple(plan.whole(*pair, _BOTH) for pair in zip(results, models, strict=True))


def _backward(cls: type, op: Operator, types: Any, inputs: Any, kwargs: Any) -> tuple[Tensor, ...]:
    problem, upstream, needs_mask_grad = split_backward_inputs(inputs)
    plan = _Plan(problem, inputs)
    local_upstream = [plan.local(tensor, _BOTH) for tensor in upstream]
    grads = plan.run(op, PLACED.backward, *local_upstream, needs_mask_grad)
    models = op(*_on_meta(inputs))
    for at, name in enumerate(BACKWARD_RESULTS):
        tensor = getattr(problem, name)
        if tensor is not None and (name != "mask" or needs_mask_grad):
            grad = plan.whole(grads[at], models[at], _ARGUMENT_AXES[name])
            grads[at] = grad if isinstance(tensor, DTensor) else grad.full_tensor()
    return tuple(grads)


def _on_meta(arguments: Sequence[Any]) -> list[Any]:
    """With these, an operator gives the shapes and strides of its whole results."""
    return [
        torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="meta")
        if isinstance(each, Tensor)
        else each
        for each in arguments
    ]


for _pair in KERNEL_OPERATORS:
    torch.library.register_torch_dispatch(_pair.forward, DTensor, _forward)
    torch.library.register_torch_dispatch(_pair.backward, DTensor, _backward)
