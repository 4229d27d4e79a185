"""Whether forward-mode AD's one level is open. Asking the tensors would slow down tiny calls.

`forward_ad` counts only the levels that it opens itself. A compiled or exported graph opens its own
through the two functions that are wrapped here.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from sdpa._compat.compiler import is_fake
from sdpa._compat.probes import optional

_IS_COUNTED = optional("torch.autograd.forward_ad:_current_level", None) is not None
_module = optional("torch._functorch.predispatch", None)
_enter = optional("torch._functorch.predispatch:_enter_dual_level_impl", None)
_exit = optional("torch._functorch.predispatch:_exit_dual_level_impl", None)
_SEES_GRAPHS = None not in (_module, _enter, _exit)

_may_be_open = False


def may_have_tangents() -> bool:
    return (
        not _IS_COUNTED
        or forward_ad._current_level >= 0
        or (not is_dynamo_compiling() and _may_be_open)
    )


def note_dual_call(tensors: Sequence[Tensor | None]) -> None:
    """Where those functions are missing, a graph that holds the call may open its level unseen."""
    global _may_be_open
    if not _SEES_GRAPHS and any(each is not None and is_fake(each) for each in tensors):
        _may_be_open = True


def _leaving_open(is_open: bool, switch: Callable[..., Any]) -> Callable[..., Any]:
    def noted(*arguments: Any, **options: Any) -> Any:
        global _may_be_open
        result = switch(*arguments, **options)
        _may_be_open = is_open
        return result

    return noted


if _SEES_GRAPHS:
    _module._enter_dual_level_impl = _leaving_open(True, _enter)
    _module._exit_dual_level_impl = _leaving_open(False, _exit)
