"""The KV cache's operators, `rotary` and the two appends: their fakes, and kernels for any device.

The CPU has its own in C++. These are torch operations that never read a tensor's value on the host,
so a CUDA graph can capture them. They therefore cannot raise on a bad index.
"""

from typing import Any

import torch
from torch import Tensor

from sdpa import _C  # noqa: F401  (defines the schemas and the CPU kernels)
from sdpa._core.checks import DTYPES, LARGEST_BYTE
from sdpa._ops.quantize import quantize

ROTARY = torch.ops.sdpa.rotary.default
APPEND = torch.ops.sdpa.cache_append.default
QUANTIZED_APPEND = torch.ops.sdpa.quantized_cache_append.default
BAD_LENGTH = -1


def rotary(
    x: Tensor,
    rotary_cos: Tensor,
    rotary_sin: Tensor,
    positions: Tensor,
    interleaved: bool = True,
    advance: bool = True,
) -> Tensor:
    """Rotates `x`, (batch, length, heads, dim). A row outside the tables becomes NaN."""
    _check_tables(x, rotary_cos, rotary_sin)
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


def quantized_cache_append(
    k_cache: Tensor,
    v_cache: Tensor,
    k_scales: Tensor | None,
    v_scales: Tensor | None,
    k: Tensor,
    v: Tensor,
    cache_seqlens: Tensor,
    cache_leftpad: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    block_table: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    interleaved: bool = True,
    query_positions: int = 0,
    lookback: int = -1,
) -> Tensor:
    """Writes `k` and `v` after each sequence's end, and returns the new ends.

    A sequence with a bad index writes nothing, and its end is `BAD_LENGTH`.
    """
    _check_tokens(k_cache, v_cache, k_scales, v_scales, k, v)
    is_latent = k_scales is not None and _is_latent(k_cache, v_cache)
    if (
        k_scales is not None
        and v_scales is not None
        and k_scales.numel()
        and not is_latent
        and k_scales.data_ptr() == v_scales.data_ptr()
    ):
        raise RuntimeError(
            "k_scales and v_scales must be two tensors, unless v_cache is a view of k_cache"
        )
    sequences, tokens = k.shape[:2]
    entries, entry_size = k_cache.shape[:2]
    old_end = cache_seqlens.long()
    start = torch.zeros_like(old_end) if cache_leftpad is None else cache_leftpad.long()
    end = old_end + tokens
    capacity = entry_size if block_table is None else entry_size * block_table.shape[1]
    good = (old_end >= 0) & (start >= 0) & (start <= end) & (end <= capacity)

    if block_table is not None:
        page_start = torch.arange(block_table.shape[1], device=k.device) * entry_size
        first_used = start if lookback < 0 else start.maximum(end - max(lookback, tokens))
        in_use = torch.maximum(page_start, first_used[:, None]) < torch.minimum(
            page_start + entry_size, end[:, None]
        )
        good &= ~(in_use & ((block_table < 0) | (block_table >= entries))).any(1)
    elif cache_batch_idx is not None:
        good &= (cache_batch_idx >= 0) & (cache_batch_idx < entries)

    if rotary_cos is not None and rotary_sin is not None and tokens > 0:
        good &= old_end + max(tokens, query_positions) <= rotary_cos.shape[0]
        k = rotary(k, rotary_cos, rotary_sin, cache_seqlens, interleaved)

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
            pairs += [(v_scales, pairs[1][1])] if is_latent else _quantized(v_cache, v_scales, v)
        _write_where(wanted, entry.expand_as(slot), slot, *pairs)
    return torch.where(good, end, BAD_LENGTH).int()


def _quantized(cache: Tensor, scales: Tensor, new: Tensor) -> list[tuple[Tensor, Tensor]]:
    values, new_scales = quantize(new, cache.dtype)
    return [(cache.view(torch.uint8), values.view(torch.uint8)), (scales, new_scales)]


def _is_latent(k_cache: Tensor, v_cache: Tensor) -> bool:
    """Whether each row of the 8-bit values is some columns of a row of the keys."""
    offset, dim = v_cache.data_ptr() - k_cache.data_ptr(), k_cache.shape[3]
    is_alike = k_cache.shape[:3] == v_cache.shape[:3] and k_cache.stride() == v_cache.stride()
    return (
        is_alike
        and k_cache.stride(3) == 1
        and 0 <= offset < dim
        and offset + v_cache.shape[3] <= dim
    )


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


def _check_tokens(
    k_cache: Tensor,
    v_cache: Tensor,
    k_scales: Tensor | None,
    v_scales: Tensor | None,
    k: Tensor,
    v: Tensor,
) -> None:
    device, is_quantized = k_cache.device, k_scales is not None
    stored = [*LARGEST_BYTE] if is_quantized else [*DTYPES]
    check_like("k_cache", k_cache, tuple(k_cache.shape), stored, device)
    check_like("k", k, tuple(k.shape), [*DTYPES] if is_quantized else [k_cache.dtype], device)
    for name, new, cache, scales in (("k", k, k_cache, k_scales), ("v", v, v_cache, v_scales)):
        check_like(name, new, (*k.shape[:2], *cache.shape[2:]), [k.dtype], device)
        _check_writable(f"{name}_cache", cache)
        if scales is not None:
            check_like(f"{name}_scales", scales, tuple(cache.shape[:3]), [torch.float32], device)
            _check_writable(f"{name}_scales", scales)


def _check_writable(name: str, tensor: Tensor) -> None:
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        if stride == 0 and size > 1 and tensor.numel() > 0:
            raise RuntimeError(f"{name} must have memory of its own, got an expanded one")


def _check_tables(x: Tensor, rotary_cos: Tensor, rotary_sin: Tensor) -> None:
    shape, most = tuple(rotary_cos.shape), x.shape[3] // 2
    check_like("rotary_cos", rotary_cos, shape, [x.dtype, torch.float32], x.device)
    check_like("rotary_sin", rotary_sin, shape, [rotary_cos.dtype], x.device)
    if len(shape) != 2 or shape[1] > most:
        raise RuntimeError(f"rotary_cos must have at most {most} columns, got shape {shape}")


def check_like(
    name: str,
    tensor: Tensor,
    shape: tuple[int, ...],
    dtypes: list[torch.dtype],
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
