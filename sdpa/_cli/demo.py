"""`python -m sdpa demo`: accuracy and speed beside PyTorch, on the shapes that models send."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention

from sdpa import _C
from sdpa._api.drop_in import scaled_dot_product_attention
from sdpa._api.explanation import explain

_SECONDS_PER_WORKLOAD = 1.0
_MIN_ROUNDS = 3
_ROW = "{:<44}{:<9}{:>8}{:>12}{:>12}{:>10}"


@dataclass(frozen=True)
class _Workload:
    batch: int
    heads: int
    kv_heads: int
    rows: int
    keys: int
    dim: int
    dtype: torch.dtype = torch.float32
    causal: bool = False
    padded: bool = False
    training: bool = False
    dropout_p: float = 0.0

    def inputs(self) -> list[Tensor]:
        """Query, key and value in the memory order that a projection, or a cache, leaves them."""
        sizes = (self.rows, self.heads), (self.keys, self.kv_heads), (self.keys, self.kv_heads)
        tensors = [torch.randn(self.batch, *size, self.dim).transpose(1, 2) for size in sizes]
        if self.rows < self.keys:
            tensors = [tensor.contiguous() for tensor in tensors]
        return [tensor.to(self.dtype) for tensor in tensors]

    def mask(self) -> Tensor | None:
        if not self.padded:
            return None
        lengths = torch.linspace(self.keys / 4, self.keys, self.batch)
        visible = torch.arange(self.keys) < lengths[:, None, None, None]
        return visible.repeat(1, 1, self.rows, 1)


# Batch, heads, key and value heads, rows, keys, head dim.
_WORKLOADS = {
    "GPT-2 prefill, 1,024 tokens": _Workload(1, 12, 12, 1024, 1024, 64, causal=True),
    "GPT-2 training with dropout, 512 tokens": _Workload(
        2, 12, 12, 512, 512, 64, causal=True, training=True, dropout_p=0.1
    ),
    "BERT, padded batch of 8 x 384 tokens": _Workload(8, 12, 12, 384, 384, 64, padded=True),
    "Whisper encoder, 1,500 frames": _Workload(1, 6, 6, 1500, 1500, 64),
    "Llama prefill in bfloat16, 512 tokens": _Workload(
        1, 32, 8, 512, 512, 128, dtype=torch.bfloat16, causal=True
    ),
    "Llama decode, 4,096 cached tokens": _Workload(1, 32, 8, 1, 4096, 128),
}


def _step(
    attend: Callable[..., Tensor], inputs: Sequence[Tensor], training: bool, **options: Any
) -> list[Tensor]:
    """The output, followed by the gradients when training."""
    inputs = [tensor.detach().requires_grad_(training) for tensor in inputs]
    out = attend(*inputs, **options)
    return [out.detach(), *(torch.autograd.grad(out, inputs, out.detach()) if training else ())]


def _relative_error(results: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    pairs = zip(results, exact, strict=True)
    return float(torch.stack([(a - b).abs().max() / b.abs().max() for a, b in pairs]).max())


def _median_seconds(*contenders: Callable[[], object]) -> list[float]:
    """Times the contenders in turns, so that a busy machine slows them alike."""
    samples: list[list[float]] = [[] for _ in contenders]
    for contender in contenders:
        contender()
    deadline = time.perf_counter() + _SECONDS_PER_WORKLOAD
    while len(samples[0]) < _MIN_ROUNDS or time.perf_counter() < deadline:
        for contender, seconds in zip(contenders, samples, strict=True):
            start = time.perf_counter()
            contender()
            seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds) for seconds in samples]


def _measure(name: str, workload: _Workload) -> str:
    inputs, mask = workload.inputs(), workload.mask()
    step = partial(
        _step,
        training=workload.training,
        attn_mask=mask,
        is_causal=workload.causal,
        enable_gqa=workload.heads != workload.kv_heads,
    )
    ours = partial(step, scaled_dot_product_attention, inputs)
    theirs = partial(step, pytorch_attention, inputs)
    query, key, value = inputs
    backend = explain(
        query, key, value, mask=mask, causal=workload.causal, dropout_p=workload.dropout_p
    ).backend
    # Without dropout, since the two libraries drop different weights.
    error = _relative_error(ours(), step(pytorch_attention, [t.double() for t in inputs]))
    their_time, our_time = _median_seconds(
        partial(theirs, dropout_p=workload.dropout_p), partial(ours, dropout_p=workload.dropout_p)
    )
    return _ROW.format(
        name,
        backend,
        f"{error:.0e}",
        f"{their_time * 1e3:.1f} ms",
        f"{our_time * 1e3:.1f} ms",
        f"{their_time / our_time:.2f}x",
    )


def main() -> None:
    torch.manual_seed(0)
    isa, threads = _C.cpu_isa(), torch.get_num_threads()
    print(f"sdpa ({isa}) beside PyTorch {torch.__version__}, on {threads} CPU threads\n")
    print(_ROW.format("workload", "backend", "error", "PyTorch", "sdpa", "speed-up"))
    for name, workload in _WORKLOADS.items():
        print(_measure(name, workload), flush=True)
    print("\nerror: the largest difference from float64, as a share of the largest value.")
    print("Times are medians; the two libraries take turns.")
