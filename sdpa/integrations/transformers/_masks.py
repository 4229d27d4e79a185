"""The mask that a model makes once per forward pass, kept as a window and key padding."""

import copy
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn.functional import pad
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from sdpa._api.dense import Window
from sdpa._compat.modes import is_transformed
from sdpa._compat.subclasses import WRAPPERS, make_wrapper
from sdpa.integrations.transformers._architectures import needs_boolean_mask
from sdpa.integrations.transformers._on_demand import OnDemand

_EVERYTHING: Window = (None, None)
_CAUSAL: Window = (None, 0)


class WindowMask(OnDemand):
    """Eager attention's `(batch, 1, rows, keys)` additive mask, built only if something reads it.

    Our attention takes `window`, `padding` and `offsets` instead. Some models edit their mask or
    compute attention themselves, and to them this is the tensor that they expect.
    """

    window: Window  # Aligned bottom-right.
    padding: Tensor | None  # Boolean (batch, 1, 1, keys).
    offsets: Tensor | None  # Of the sequences that a batch of one is packed from.
    dense: Tensor | None  # Once built it may be edited, so it replaces the three above.
    _build: Callable[[], Tensor]

    def __new__(
        cls, window: Window, padding: Tensor | None, offsets: Tensor | None, request: dict[str, Any]
    ) -> Any:
        shape = (request["batch_size"], 1, request["q_length"], request["kv_length"])
        mask = make_wrapper(cls, shape, dtype=request["dtype"], device=request["device"])
        mask.window, mask.padding, mask.offsets, mask.dense = window, padding, offsets, None
        always: dict[str, Any] = request | {"allow_is_bidirectional_skip": False}
        mask._build = partial(masking_utils.eager_mask, **always)
        return mask

    def plain(self) -> Tensor:
        if self.dense is None:
            self.dense = self._build().contiguous()
        return self.dense

    def data_ptr(self) -> int:
        return self.plain().data_ptr()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.plain(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WindowMask(shape={tuple(self.shape)}, window={self.window})"


def make_mask(**request: Any) -> Tensor | None:
    """What `AttentionMaskInterface` calls. The result always means what eager's mask does."""
    if needs_boolean_mask(request.get("config")):
        request["allow_is_causal_skip"] = False
        return masking_utils.sdpa_mask(**request)
    if _is_traced(request):
        if request.get("attention_mask") is not None:
            request["allow_is_bidirectional_skip"] = False  # That would read the padding.
        return masking_utils.eager_mask(**request)
    function, offsets = _unpacked(request)
    # Without either flag the caller is about to read the mask, or to pass it to compiled code.
    # Packing clears both.
    may_skip = request.get("allow_is_causal_skip") or request.get("allow_is_bidirectional_skip")
    may_wait = (may_skip or offsets is not None) and not WRAPPERS.why_not
    window = _window(function, request) if may_wait else None
    if window is None:
        return masking_utils.eager_mask(**request)
    padding = _padding(request)
    if window == _EVERYTHING and padding is None and offsets is None:
        return None
    return WindowMask(window, padding, offsets, request)


def _is_traced(request: dict[str, Any]) -> bool:
    """Whether the padding has no values yet, or may have others when the model is replayed."""
    tokens = request.get("attention_mask")
    if torch.compiler.is_compiling() or is_tracing(tokens) or get_proxy_mode() is not None:
        return True
    return tokens is not None and (tokens.is_meta or is_transformed([tokens]))


def _unpacked(request: dict[str, Any]) -> tuple[object, Tensor | None]:
    """If position IDs restart within one row: each sequence's mask function, and their offsets."""
    function = request["mask_function"]
    match _closed_over(function, "and_masks"):
        case {"mask_functions": (each, packed)} if request["batch_size"] == 1:
            inner = _closed_over(each, "remap_positions_for_packed_sequence")
            outer = _closed_over(packed, "packed_sequence_mask_function")
            if inner and outer:
                lengths = outer["packed_sequence_mask"][0].unique_consecutive(return_counts=True)[1]
                return inner["mask_function"], pad(lengths.cumsum(0), (1, 0)).int()
    return function, None


def _window(function: object, request: dict[str, Any]) -> Window | None:
    """The window that shows what the mask function does, if there is one."""
    size = request.get("local_size")
    if "q_length" not in request:  # Early versions of transformers 5 give positions in a tensor.
        return None
    if function is masking_utils.bidirectional_mask_function:
        return _EVERYTHING
    if not _ends_at_last_key(request):
        return None
    if function is masking_utils.causal_mask_function:
        return _CAUSAL
    if size is None or size < 1:
        return None
    if _same_closure(function, masking_utils.sliding_window_causal_mask_function(size)):
        return size - 1, 0
    if _same_closure(function, masking_utils.sliding_window_bidirectional_mask_function(size)):
        return size, size
    return None


def _ends_at_last_key(request: dict[str, Any]) -> bool:
    """Whether the last row sits at the last key. In a static cache, unused slots follow it."""
    rows_end = request["q_offset"] + request["q_length"]
    keys_end = request["kv_offset"] + request["kv_length"]
    return isinstance(rows_end, int) and isinstance(keys_end, int) and rows_end == keys_end


def _same_closure(one: object, other: object) -> bool:
    """Whether two functions are the same code, closed over the same integers and functions."""
    if isinstance(one, FunctionType) and isinstance(other, FunctionType):
        return one.__code__ is other.__code__ and _same_closure(_captured(one), _captured(other))
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_same_closure, one, other))
    return isinstance(one, int) and isinstance(other, int) and one == other


def _closed_over(function: object, maker: str) -> dict[str, Any]:
    """What `function` has captured, if the function of that name in `masking_utils` made it."""
    if not (isinstance(function, FunctionType) and function.__globals__ is vars(masking_utils)):
        return {}
    captured = dict(zip(function.__code__.co_freevars, _captured(function), strict=True))
    return captured if function.__qualname__.startswith(f"{maker}.") else {}


def _captured(function: FunctionType) -> tuple[object, ...]:
    return tuple(cell.cell_contents for cell in function.__closure__ or ())


def _padding(request: dict[str, Any]) -> Tensor | None:
    keys, first_key = request["kv_length"], request["kv_offset"]
    tokens = masking_utils.prepare_padding_mask(request["attention_mask"], keys, first_key)
    if tokens is None:
        return None
    visible = tokens[:, None, None, first_key : first_key + keys].bool()
    # On a GPU this waits once a forward pass, as transformers does: the CUDA kernels take no mask.
    return None if visible.all() else visible
