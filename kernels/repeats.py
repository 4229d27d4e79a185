"""Repeats a plain prefill's launch on other tensors of the same layout, as a model's layers ask.

Describing a call and finding its variant take longer than launching it.
"""

from collections.abc import Hashable

from torch import Tensor

from sdpa._core.problem import Problem
from sdpa._kernels import tuning
from sdpa._kernels.call import ALIGNMENT, Call, Results, view_of
from sdpa._kernels.variants import Launch

_MOST_LAYOUTS = 64

# Their views hold no tensors.
_launches: dict[Hashable, Launch] = {}


def layout_of(problem: Problem, out: Tensor) -> Hashable | None:
    """All that decides the launch, but for four addresses. None if there is more to it."""
    query, key, value, *options = problem.arguments()
    addresses = query.data_ptr() | key.data_ptr() | value.data_ptr() | out.data_ptr()
    if Tensor in map(type, options) or addresses % ALIGNMENT or tuning.IS_ON:
        return None
    shapes = query.shape, key.shape, value.shape
    strides = query.stride(), key.stride(), value.stride()
    return query.device, query.dtype, shapes, strides, *options


def remember(layout: Hashable, launch: Launch) -> None:
    if len(_launches) >= _MOST_LAYOUTS:
        _launches.clear()
    _launches[layout] = _on(launch, None, None, None, None)


def repeat(layout: Hashable, problem: Problem, out: Tensor) -> bool:
    """Launches what was remembered for `layout`, if anything was."""
    launch = _launches.get(layout)
    if launch is not None:
        _on(launch, problem.query, problem.key, problem.value, out).run()
    return launch is not None


def _on(launch: Launch, *tensors: Tensor | None) -> Launch:
    call, key_descriptor, value_descriptor, results, *sizes = launch.arguments
    pairs = zip(tensors, (*call[:3], results.out), strict=True)
    query, key, value, out = [view_of((tensor, *view[1:])) for tensor, view in pairs]
    call, results = Call(query, key, value, *call[3:]), Results(out, None, None)
    arguments = call, key_descriptor, value_descriptor, results, *sizes
    return Launch(launch.variant, launch.programs, arguments)
