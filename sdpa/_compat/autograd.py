"""Stepping below autograd and back up, and asking where a backward pass has got to."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from sdpa._compat.probes import Feature, optional

OUTSIDE_BACKWARD = -1

_BelowAutograd = optional("torch:_C._AutoDispatchBelowAutograd", None)
_is_excluded = optional("torch:_C._dispatch_tls_is_dispatch_key_excluded", lambda _: False)

_IN_KERNELS = Feature("differentiating the formula inside an operator")
_SetExcluded = _IN_KERNELS.needs("torch:_C._SetExcludeDispatchKeyGuard")
_AUTOGRAD_KEY = _IN_KERNELS.needs("torch:_C.DispatchKey.AutogradFunctionality")

# Without these, checkpointed code is recomputed under the settings that hold during backward.
RECOMPUTATION = Feature("recomputing with the settings of forward")
backward_id = RECOMPUTATION.needs("torch:_C._current_graph_task_id", lambda: OUTSIDE_BACKWARD)
next_node_number = RECOMPUTATION.needs("torch:autograd._get_sequence_nr", lambda: 0)
_running_node = RECOMPUTATION.needs("torch:_C._current_autograd_node", lambda: None)
RECOMPUTATION.needs("torch:_C._functions.AddBackward0._sequence_nr")
_saving_hooks = RECOMPUTATION.needs(
    "torch:_C._autograd._top_saved_tensors_default_hooks", lambda _: None
)
_is_forward_ad_enabled = RECOMPUTATION.needs("torch:_C._is_fwd_grad_enabled", lambda: True)
_ForeignThread = RECOMPUTATION.needs("threading:_DummyThread")


def is_below_autograd() -> bool:
    """Whether this runs inside an operator's kernel."""
    if torch.compiler.is_dynamo_compiling() or _IN_KERNELS.why_not is not None:
        return False
    return _is_excluded(_AUTOGRAD_KEY) and not torch.is_inference_mode_enabled()


def call_below_autograd(operator: Callable[..., Any], *arguments: Any) -> tuple[Tensor, ...]:
    """An operator's results, without a visit to its Autograd kernel."""
    if _BelowAutograd is not None:
        with _BelowAutograd():
            return operator(*arguments)
    with torch.inference_mode():
        results = operator(*arguments)
    return tuple(result.clone() for result in results)  # Autograd may save these.


@contextmanager
def private_autograd() -> Iterator[None]:
    """For a graph that lives and dies inside a kernel, where autograd is otherwise off.

    A checkpoint's hooks must not take that graph's tensors for its own.
    """
    _IN_KERNELS.require()
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with (
        torch.inference_mode(False),
        _SetExcluded(_AUTOGRAD_KEY, False),
        torch.enable_grad(),
        nullcontext() if _saving_hooks(True) is None else hooks,
    ):
        yield


def running_node_number() -> int | None:
    """That of the node whose backward this thread is in. A thread numbers its nodes in order."""
    node = _running_node()
    return None if node is None or RECOMPUTATION.why_not else node._sequence_nr()


def is_device_thread() -> bool:
    """Whether this is a thread of autograd's, which runs the nodes of the one in `backward()`."""
    return isinstance(threading.current_thread(), _ForeignThread)


def checkpoint_hook() -> object | None:
    """What stands for the non-reentrant checkpoint whose forward or recomputation is running."""
    hooks = _saving_hooks(True)
    if hooks is None:
        return None
    return hooks[0] if getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint" else None


def is_recomputing(hook: object) -> bool:
    return "_recomputation_hook" in getattr(hook, "__qualname__", "")


def is_inside_function() -> bool:
    """Whether the forward of an `autograd.Function` is running, as in a reentrant checkpoint."""
    return not (_is_forward_ad_enabled() or torch.is_inference_mode_enabled())
