"""The KV cache's operators, `rotary` and the two appends: their fakes, and kernels for any device.

The CPU has its own in C++, and a GPU with Triton has those of kernels/cache.py. These are torch
operations that never read a tensor's value on the host, so a CUDA graph can capture them. They
therefore cannot raise on a bad index.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdpa import _C  # noqa: F401  (defines the schemas and the CPU kernels)
from sdpa._compat.compiler import is_fake
from sdpa._core.checks import DTYPES, LARGEST_BYTE
from sdpa._ops.quantize import check_floating, quantize

ROTARY = torch.ops.sdpa.rotary.default
APPEND = torch.ops.sdpa.cache_append.default
QUANTIZED_APPEND = torch.ops.sdpa.quantized_cache_append.default
BAD_LENGTH = -1
_LONGEST = 2**31 - 1  # Lengths are int32.
_INT32, _FLOAT32 = (torch.int32,), (torch.float32,)


class Append(NamedTuple):
    """The arguments of `quantized_cache_append`. Those of `cache_append` have no scales."""

    k_cache: Tensor
    v_cache: Tensor
    k_scales: Tensor | None
    v_scales: Tensor | None
    k: Tensor
    v: Tensor
    cache_seqlens: Tensor
    cache_leftpad: Tensor | None = None
    cache_batch_idx: Tensor | None = None
    block_table: Tensor | None = None
    rotary_cos: Tensor | None = None
    rotary_sin: Tensor | None = None
    interleaved: bool = True
    query_positions: int = 0
    lookback: int = -1

    def capacity(self) -> int:
        pages = 1 if self.block_table is None else self.block_table.shape[1]
        return min(self.k_cache.shape[1] * pages, _LONGEST)

    def limits(self) -> tuple[int, int]:
        """The largest good `cache_seqlens`, and how many slots before its end need a page."""
        capacity, tokens = self.capacity(), self.k.shape[1]
        longest = capacity - tokens
        if self.rotary_cos is not None and tokens > 0:
            longest = min(longest, self.rotary_cos.shape[0] - max(tokens, self.query_positions))
        needed = capacity if self.lookback < 0 else min(max(self.lookback, tokens), capacity)
        return max(longest, -1), needed

    def is_latent(self) -> bool:
        """Whether each row of the values is 8-bit, and some columns of a row of the keys."""
        if self.k_scales is None:
            return False
        keys, values = self.k_cache, self.v_cache
        offset, dim = _distance(keys, values), keys.shape[3]
        return (
            0 <= offset < dim
            and offset + values.shape[3] <= dim
            and keys.shape[:3] == values.shape[:3]
            and keys.stride() == values.stride()
            and keys.stride(3) == 1
        )


def _distance(first: Tensor, second: Tensor) -> int:
    """In bytes. A tracer's tensors have no addresses, and give -1 unless they share a storage."""
    if not is_fake(first):
        return second.data_ptr() - first.data_ptr()
    if first.untyped_storage() is not second.untyped_storage():
        return -1
    return int(second.storage_offset() - first.storage_offset()) * first.element_size()


def rotary(
    x: Tensor,
    rotary_cos: Tensor,
    rotary_sin: Tensor,
    positions: Tensor,
    interleaved: bool = True,
    advance: bool = True,
) -> Tensor:
    """Rotates `x`, (batch, length, heads, dim). A row outside the tables becomes NaN."""
    check_rotary(x, rotary_cos, rotary_sin, positions)
    table_rows, pairs = rotary_cos.shape
    if table_rows == 0:
        return x.new_full(x.shape, torch.nan)
    position = positions.long()[:, None]
    if advance:
        position = position + torch.arange(x.shape[1], device=x.device)
    row = position.clamp(0, table_rows - 1)
    wide = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table[row].to(wide).unsqueeze(2) for table in (rotary_cos, rotary_sin))

    if interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    out = x.clone(memory_format=torch.contiguous_format)
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., first] * sin + x[..., second] * cos
    return out.masked_fill_((row != position)[..., None, None], torch.nan)


def cache_append(k_cache: Tensor, v_cache: Tensor, *arguments: Any, **options: Any) -> Tensor:
    return quantized_cache_append(k_cache, v_cache, None, None, *arguments, **options)


def quantized_cache_append(*arguments: Any, **options: Any) -> Tensor:
    return append(Append(*arguments, **options))


def append(call: Append) -> Tensor:
    """Writes `k` and `v` after each sequence's end, and returns the new ends.

    A sequence with a bad index writes nothing, and its end is `BAD_LENGTH`.
    """
    check_append(call)
    k_cache, v_cache, k_scales, v_scales, k, v = call[:6]
    block_table, cache_batch_idx = call.block_table, call.cache_batch_idx
    sequences, tokens = k.shape[:2]
    entries, entry_size = k_cache.shape[:2]
    capacity, (longest, lookback) = call.capacity(), call.limits()
    old_end = call.cache_seqlens.long()
    start = torch.zeros_like(old_end) if call.cache_leftpad is None else call.cache_leftpad.long()
    end = old_end + tokens
    good = (old_end >= 0) & (old_end <= longest) & (start >= 0) & (start <= end)

    if block_table is not None:
        page_start = torch.arange(block_table.shape[1], device=k.device) * entry_size
        first_used = start.maximum(end - lookback)
        in_use = torch.maximum(page_start, first_used[:, None]) < torch.minimum(
            page_start + entry_size, end[:, None]
        )
        good &= ~(in_use & ((block_table < 0) | (block_table >= entries))).any(1)
    elif cache_batch_idx is not None:
        good &= (cache_batch_idx >= 0) & (cache_batch_idx < entries)

    if call.rotary_cos is not None and call.rotary_sin is not None and tokens > 0:
        k = rotary(k, call.rotary_cos, call.rotary_sin, call.cache_seqlens, call.interleaved)

    if min(sequences, tokens, entries, capacity) > 0:
        slot = (old_end[:, None] + torch.arange(tokens, device=k.device)).clamp(0, capacity - 1)
        wanted = good[:, None] & (slot >= start[:, None])
        if block_table is not None:
            entry, slot = block_table.gather(1, slot // entry_size), slot % entry_size
        elif cache_batch_idx is not None:
            entry = cache_batch_idx[:, None]
        else:
            entry = torch.arange(sequences, device=k.device)[:, None]
        pairs = [(k_cache, k), (v_cache, v)]
        if k_scales is not None and v_scales is not None:
            pairs = _quantized(k_cache, k_scales, k)
            shared = [(v_scales, pairs[1][1])]
            pairs += shared if call.is_latent() else _quantized(v_cache, v_scales, v)
        _write_where(wanted, entry.long().expand_as(slot), slot, *pairs)
    return torch.where(good, end, BAD_LENGTH).int()


def _quantized(cache: Tensor, scales: Tensor, new: Tensor) -> list[tuple[Tensor, Tensor]]:
    values, new_scales = quantize(new, cache.dtype)
    if cache.is_floating_point():  # Few operators take float8.
        cache, values = cache.view(torch.uint8), values.view(torch.uint8)
    return [(cache, values), (scales, new_scales)]


def _write_where(
    wanted: Tensor, entry: Tensor, slot: Tensor, *pairs: tuple[Tensor, Tensor]
) -> None:
    """`cache[entry[wanted], slot[wanted]] = new[wanted]` for each pair, in shapes known beforehand.

    An unwanted token repeats the first wanted one's write, so the two may race harmlessly. If none
    is wanted, all write the cache's first slot back over itself.
    """
    wanted = wanted.flatten()
    any_wanted = wanted.any()
    own = torch.arange(wanted.shape[0], device=wanted.device)
    source = torch.where(wanted, own, wanted.int().argmax())
    entry, slot = (index.flatten()[source] * any_wanted for index in (entry, slot))
    for cache, new in pairs:
        cache[entry, slot] = torch.where(any_wanted, new.flatten(0, 1)[source], cache[0, 0])


def check_append(call: Append) -> None:
    """All that can be known without reading a tensor's values. A kernel trusts the rest."""
    _check_tokens(*call[:6])
    k, table, k_scales, v_scales = call.k, call.block_table, call.k_scales, call.v_scales
    each_sequence, device = (k.shape[0],), k.device
    check_like("cache_seqlens", call.cache_seqlens, each_sequence, _INT32, device)
    if call.cache_leftpad is not None:
        check_like("cache_leftpad", call.cache_leftpad, each_sequence, _INT32, device)
    if call.cache_batch_idx is not None:
        check_like("cache_batch_idx", call.cache_batch_idx, each_sequence, _INT32, device)
        if table is not None:
            raise RuntimeError("cache_batch_idx must be None when block_table is given")
    elif table is not None:
        check_like(
            "block_table", table, (*each_sequence, *(table.shape[1:2] or [1])), _INT32, device
        )
    elif call.k_cache.shape[0] < each_sequence[0]:
        raise RuntimeError(
            f"k_cache must have an entry for each of {each_sequence[0]} sequences,"
            f" got {call.k_cache.shape[0]}"
        )
    if call.rotary_cos is not None and call.rotary_sin is not None:
        _check_tables(k, call.rotary_cos, call.rotary_sin)
    elif call.rotary_cos is not call.rotary_sin:
        raise RuntimeError("rotary_cos and rotary_sin must be given together")
    if k_scales is not None and v_scales is not None:
        is_shared = k_scales.numel() > 0 and _distance(k_scales, v_scales) == 0
        if is_shared and not call.is_latent():
            raise RuntimeError(
                "k_scales and v_scales must be two tensors, unless v_cache is a view of k_cache"
            )


def check_rotary(x: Tensor, rotary_cos: Tensor, rotary_sin: Tensor, positions: Tensor) -> None:
    check_floating("x", x)
    _check_tables(x, rotary_cos, rotary_sin)
    check_like("positions", positions, (x.shape[0],), _INT32, x.device)


def _check_tokens(
    k_cache: Tensor,
    v_cache: Tensor,
    k_scales: Tensor | None,
    v_scales: Tensor | None,
    k: Tensor,
    v: Tensor,
) -> None:
    device, dtype, slots = k_cache.device, k_cache.dtype, k_cache.shape
    stored = DTYPES if k_scales is None else LARGEST_BYTE
    if len(slots) != 4 or v_cache.dim() != 4 or dtype not in stored:
        raise RuntimeError(
            f"k_cache must be {' or '.join(map(str, stored))}, and 4-D like v_cache,"
            f" got {dtype} and shapes {tuple(slots)} and {tuple(v_cache.shape)}"
        )
    check_floating("k", k)
    (entries, size, key_heads, key_dim), (_, _, value_heads, value_dim) = slots, v_cache.shape
    (sequences, tokens, _, _), given = k.shape, (dtype if k_scales is None else k.dtype,)
    check_like("v_cache", v_cache, (entries, size, value_heads, value_dim), (dtype,), device)
    check_like("k", k, (sequences, tokens, key_heads, key_dim), given, device)
    check_like("v", v, (sequences, tokens, value_heads, value_dim), given, device)
    _check_writable("k_cache", k_cache)
    _check_writable("v_cache", v_cache)
    if k_scales is not None and v_scales is not None:
        check_like("k_scales", k_scales, (entries, size, key_heads), _FLOAT32, device)
        check_like("v_scales", v_scales, (entries, size, value_heads), _FLOAT32, device)
        _check_writable("k_scales", k_scales)
        _check_writable("v_scales", v_scales)


def _check_writable(name: str, tensor: Tensor) -> None:
    strides = tensor.stride()
    if 0 in strides and tensor.numel() > 0:
        for size, stride in zip(tensor.shape, strides, strict=True):
            if stride == 0 and size > 1:
                raise RuntimeError(f"{name} must have memory of its own, got an expanded one")


def _check_tables(x: Tensor, rotary_cos: Tensor, rotary_sin: Tensor) -> None:
    shape, most, device = tuple(rotary_cos.shape), x.shape[3] // 2, x.device
    check_like("rotary_cos", rotary_cos, shape, (x.dtype, torch.float32), device)
    check_like("rotary_sin", rotary_sin, shape, (rotary_cos.dtype,), device)
    if len(shape) != 2 or shape[1] > most:
        raise RuntimeError(f"rotary_cos must have at most {most} columns, got shape {shape}")


def check_like(
    name: str,
    tensor: Tensor,
    shape: tuple[int, ...],
    dtypes: Collection[torch.dtype],
    device: torch.device,
) -> None:
    if tensor.shape != shape or tensor.dtype not in dtypes or tensor.device != device:
        allowed = " or ".join(map(str, dict.fromkeys(dtypes)))
        raise RuntimeError(
            f"{name} must have shape {shape} and dtype {allowed} on {device},"
            f" got {tuple(tensor.shape)} and {tensor.dtype} on {tensor.device}"
        )


# The fakes check too, because one meta tensor among real ones is enough to send a call to them.
def _rotary_fake(x: Tensor, rotary_cos: Tensor, rotary_sin: Tensor, *_: Any) -> Tensor:
    _check_tables(x, rotary_cos, rotary_sin)
    return x.new_empty(x.shape)


def _append_fake(k_cache: Tensor, v_cache: Tensor, *arguments: Any) -> Tensor:
    return _quantized_append_fake(k_cache, v_cache, None, None, *arguments)


def _quantized_append_fake(*arguments: Any) -> Tensor:
    _check_tokens(*arguments[:6])
    return arguments[4].new_empty(arguments[4].shape[0], dtype=torch.int32)


_library = torch.library.Library("sdpa", "FRAGMENT")
for _operator, _kernel, _fake in (
    (ROTARY, rotary, _rotary_fake),
    (APPEND, cache_append, _append_fake),
    (QUANTIZED_APPEND, quantized_cache_append, _quantized_append_fake),
):
    _library.impl(_operator, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(_operator, _fake, lib=_library)
