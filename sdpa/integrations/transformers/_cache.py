"""A KV cache that appends in place."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from sdpa._core.checks import LARGEST_BYTE
from sdpa.integrations.transformers._quantized import QuantizedStates, WithoutGradient

_MIN_SPARE_TOKENS = 64


class GrowingCache(DynamicCache):
    """A `DynamicCache` that writes new tokens into spare room, and copies only when that runs out.

    Given the model's `config`, layers with a sliding window keep only that window. With a `dtype`
    of `torch.int8` or `torch.float8_e4m3fn`, it stores keys and values in 8 bits.
    """

    def __init__(
        self, config: PreTrainedConfig | None = None, *, dtype: torch.dtype | None = None
    ) -> None:
        if not (config is None or isinstance(config, PreTrainedConfig)):
            raise RuntimeError(
                f"config must be a transformers config or None, got {type(config).__name__}"
            )
        if dtype not in (None, *LARGEST_BYTE):
            raise RuntimeError(
                f"dtype must be torch.int8, torch.float8_e4m3fn or None, got {dtype!r}"
            )
        super().__init__(config=config)
        self.layers = [_growing(layer, dtype) for layer in self.layers]
        if self.layer_class_to_replicate is not None:
            self.layer_class_to_replicate: Any = partial(_GrowingLayer, byte_dtype=dtype)


def _growing(layer: Any, byte_dtype: torch.dtype | None) -> Any:
    if type(layer) is DynamicLayer:
        return _GrowingLayer(byte_dtype=byte_dtype)
    if type(layer) is DynamicSlidingWindowLayer:
        return _GrowingWindowLayer(layer.sliding_window, byte_dtype=byte_dtype)
    return layer  # Recurrent and compressed layers hold more than keys and values.


class _Room:
    """A `(batch, heads, capacity, dim)` buffer in which a run of tokens can grow."""

    def __init__(self) -> None:
        self._buffer: Tensor | None = None

    def append(self, past: Tensor, new: Tensor) -> Tensor:
        """`torch.cat([past, new], dim=2)`, leaving `past` in place if it lies in the buffer."""
        if not _can_append_in_place(past, new):
            self._buffer = None
            return torch.cat([past, new], dim=-2)
        kept, added = past.shape[2] if past.dim() == 4 else 0, new.shape[2]
        tokens = kept + added
        # A prompt gets little spare room. It arrives while activations are at their peak, and a
        # buffer of about their size can take the place of a freed one.
        capacity = tokens + max(tokens // 2 if kept else 0, _MIN_SPARE_TOKENS)
        buffer, start = self._buffer, self._find(past)
        # A window that follows a long prompt gives the prompt's memory back.
        if buffer is None or start is None or not start + tokens <= buffer.shape[2] <= 2 * capacity:
            buffer, start = new.new_empty((*new.shape[:2], capacity, new.shape[3])), 0
            if kept:
                buffer.narrow(2, 0, kept).copy_(past)
            self._buffer = buffer
        buffer.narrow(2, start + kept, added).copy_(new)
        return buffer.narrow(2, start, tokens)

    def _find(self, past: Tensor) -> int | None:
        """The slot at which `past` starts. Cropping keeps it in the buffer; reordering does not."""
        buffer = self._buffer
        if buffer is None or (buffer.is_inference() and not torch.is_inference_mode_enabled()):
            return None
        if past.stride() != buffer.stride() or past.shape[:2] != buffer.shape[:2]:
            return None
        offset = past.storage_offset()
        if past.data_ptr() != buffer.data_ptr() + offset * past.element_size():
            return None
        return offset // buffer.stride(2)


def _can_append_in_place(past: Tensor, new: Tensor) -> bool:
    # Autograd may have saved the earlier tokens, and would take an append for a change to them.
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or new.dim() != 4:
        return False
    if past.dtype != new.dtype or past.device != new.device:
        return False
    have, got = past.shape, new.shape
    return have == (0,) or (have[:2] == got[:2] and have[3:] == got[3:])


class _GrowingLayer(DynamicLayer):
    _byte_dtype: torch.dtype | None = None  # Caches that were pickled without it have none.

    def __init__(self, *arguments: Any, byte_dtype: torch.dtype | None = None) -> None:
        super().__init__(*arguments)
        self._key_room, self._value_room, self._byte_dtype = _Room(), _Room(), byte_dtype

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        if self._byte_dtype is None:
            return self._append(key_states, value_states)
        is_compiling = torch.compiler.is_compiling()
        update = torch.compiler.disable(self._append_bytes) if is_compiling else self._append_bytes
        return update(key_states, value_states, is_compiling)

    def _append(self, key_states: Tensor, value_states: Tensor) -> tuple[Tensor, Tensor]:
        assert self.keys is not None and self.values is not None
        keys = self._extend(self._key_room, self.keys, key_states)
        values = self._extend(self._value_room, self.values, value_states)
        self.keys, self.values = keys, values
        return keys, values

    def _extend(self, room: _Room, past: Tensor, new: Tensor) -> Tensor:
        if self._byte_dtype is None:
            return room.append(past, new)
        added = QuantizedStates.of(new, self._byte_dtype)
        # Offloading, among other things, leaves the past widened.
        is_empty = past.dim() != 4
        records = (
            added.records.new_empty(0)
            if is_empty
            else QuantizedStates.of(past, self._byte_dtype).records
        )
        return added.holding(room.append(records, added.records))

    def _append_bytes(self, key_states: Tensor, value_states: Tensor, widens: bool) -> Any:
        """Only eager code that needs no gradient gets the bytes themselves."""
        with torch.no_grad():
            keys, values = self._append(key_states, value_states)
        if not (
            widens
            or (
                torch.is_grad_enabled() and (key_states.requires_grad or value_states.requires_grad)
            )
        ):
            return keys, values
        pairs: Any = (keys, key_states), (values, value_states)
        return tuple(WithoutGradient.apply(held.plain(), new) for held, new in pairs)

    def reset(self) -> None:
        if self._byte_dtype is not None and self.is_initialized:
            self.keys = self.values = torch.empty(0)  # Some versions of transformers zero them.
        super().reset()
        self._key_room, self._value_room = _Room(), _Room()


class _GrowingWindowLayer(_GrowingLayer, DynamicSlidingWindowLayer):
    def _append(self, key_states: Tensor, value_states: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = super()._append(key_states, value_states)
        added, seen = key_states.shape[-2], self.sliding_window - 1
        self.cumulative_length += added
        if not getattr(self, "record_past", False):  # Speculative decoding crops it later.
            self.keys, self.values = _last(keys, seen), _last(values, seen)
        return _last(keys, seen + added), _last(values, seen + added)


def _last(states: Tensor, tokens: int) -> Tensor:
    return states[..., max(states.shape[-2] - tokens, 0) :, :]
