"""The KV cache's operators, `rotary` and `cache_append`: their fakes, and kernels for any device.

The CPU has its own in C++. These are torch operations that never read a tensor's value on the host,
so a CUDA graph can capture them. They therefore cannot raise on a bad index.
"""

from typing import Any

import torch
from torch import Tensor

from sdpa import _C  # noqa: F401  (defines the schemas and the CPU kernels)

ROTARY = torch.ops.sdpa.rotary.default
APPEND = torch.ops.sdpa.cache_append.default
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


def cache_append(
    k_cache: Tensor,
    v_cache: Tensor,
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
) -> Tensor:
    """Writes `k` and `v` after each sequence's end, and returns the new ends.

    A sequence with a bad index writes nothing, and its end is `BAD_LENGTH`.
    """
    _check_tokens(k_cache, v_cache, k, v)
    sequences, tokens = k.shape[:2]
    entries, entry_size = k_cache.shape[:2]
    old_end = cache_seqlens.long()
    start = torch.zeros_like(old_end) if cache_leftpad is None else cache_leftpad.long()
    end = old_end + tokens
    capacity = entry_size if block_table is None else entry_size * block_table.shape[1]
    good = (old_end >= 0) & (start >= 0) & (start <= end) & (end <= capacity)

    if block_table is not None:
        page_start = torch.arange(block_table.shape[1], device=k.device) * entry_size
        in_use = torch.maximum(page_start, start[:, None]) < torch.minimum(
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
        _write_where(wanted, entry.expand_as(slot), slot, (k_cache, k), (v_cache, v))
    return torch.where(good, end, BAD_LENGTH).int()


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


def _check_tokens(k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor) -> None:
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        check_like(name, new, (*k.shape[:2], *cache.shape[2:]), [k_cache.dtype], k_cache.device)
        for size, stride in zip(cache.shape, cache.stride(), strict=True):
            if stride == 0 and size > 1 and cache.numel() > 0:
                raise RuntimeError(f"{name}_cache must have memory of its own, got an expanded one")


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


def _cache_append_fake(k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    _check_tokens(k_cache, v_cache, k, v)
    return k.new_empty(k.shape[0], dtype=torch.int32)


_library = torch.library.Library("sdpa", "FRAGMENT")
_library.impl(ROTARY, rotary, "CompositeExplicitAutograd")
_library.impl(APPEND, cache_append, "CompositeExplicitAutograd")
torch.library.register_fake(ROTARY, _rotary_fake, lib=_library)
torch.library.register_fake(APPEND, _cache_append_fake, lib=_library)
