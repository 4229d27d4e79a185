"""The route of `torch.nn.attention.flex_attention.flex_attention`, for CPU tensors.

That function refuses CPU gradients in Python, before any operator is dispatched, and callers hold
it by many names. So the function object stays, and gets new code that asks `route` on each call.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import torch

from sdpa._api.flex import flex_results
from sdpa._backends.kernel import PLAIN_TYPES
from sdpa._compat.import_hooks import when_imported
from sdpa._compat.lifting import LIFTING
from sdpa._core.autocast import dtype_after_autocast
from sdpa._core.checks import DTYPES
from sdpa._dispatch.forcing import forced_name
from sdpa._routing.state import NOT_ACTIVE, routing

_native: Callable[..., Any]
_aux_output: Callable[..., Any]


def register(library: torch.library.Library) -> None:
    when_imported("torch.nn.attention.flex_attention", _redirect)


def _redirect(module: ModuleType) -> None:
    global _native, _aux_output
    function = module.flex_attention
    if function.__closure__ or _parameters(function) != _parameters(_stand_in):
        return  # A torch whose function takes something new keeps it.
    _native = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    _native.__kwdefaults__, _aux_output = function.__kwdefaults__, module.AuxOutput
    function.__code__ = _stand_in.__code__


def _parameters(function: Callable[..., Any]) -> list[tuple[str, Any]]:
    signature = inspect.signature(function, follow_wrapped=False)
    return [(each.name, each.kind) for each in signature.parameters.values()]


def _stand_in(
    query: Any,
    key: Any,
    value: Any,
    score_mod: Any,
    block_mask: Any,
    scale: Any,
    enable_gqa: Any,
    return_lse: Any,
    kernel_options: Any,
    *,
    return_aux: Any,
) -> Any:
    from sdpa._routing.flex import route  # This code runs among PyTorch's globals.

    arguments = query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse
    return route(arguments, kernel_options, return_aux)


def route(arguments: tuple[Any, ...], kernel_options: Any, return_aux: Any) -> Any:
    inputs = arguments[:3]
    if _is_active() and _are_ours(inputs):
        if any(each.requires_grad for each in inputs) or forced_name() is not None:
            return flex_results(arguments, return_aux, _aux_output)
        if not torch.compiler.is_compiling():
            with suppress(Exception):  # PyTorch takes more, and words its own errors.
                return flex_results(arguments, return_aux, _aux_output)
        # An exported program that does not need us should load without us.
        elif LIFTING.why_not is None and not torch.compiler.is_exporting():
            return flex_results(arguments, return_aux, _aux_output)
    return _native(*arguments, kernel_options, return_aux=return_aux)


def _is_active() -> bool:
    if torch.compiler.is_dynamo_compiling():
        return routing.is_active
    return routing.why_not() is not NOT_ACTIVE


def _are_ours(inputs: tuple[Any, ...]) -> bool:
    are_plain = all(
        type(each) in PLAIN_TYPES and each.is_cpu and not each.is_nested and each.dtype in DTYPES
        for each in inputs
    )
    return are_plain and len({dtype_after_autocast(each) for each in inputs}) == 1
