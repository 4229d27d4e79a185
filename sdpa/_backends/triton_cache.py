"""The KV cache's operators on a GPU: one Triton launch each, whichever backend then attends.

Where Triton cannot serve, they are the torch operations of `_ops/`, which take dozens of launches.
"""

from functools import cached_property
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from sdpa._backends.gpu.first_use import CheckedOnFirstUse
from sdpa._backends.gpu.self_check import mismatch
from sdpa._backends.triton import why_no_triton
from sdpa._core.gpu_facts import GpuFacts
from sdpa._ops import cache as any_device
from sdpa._ops.cache import APPEND, QUANTIZED_APPEND, ROTARY, Append, check_append, check_rotary
from sdpa._ops.quantize import QUANTIZE, check_quantize, quantize

_LARGEST_DIM = 4096  # A whole row lies in registers.
_MOST_ROWS = 2**30  # The kernels count a sequence's rows in int32.


class TritonCache(CheckedOnFirstUse):
    def register(self, library: torch.library.Library, key: str, **options: Any) -> None:
        library.impl(APPEND, self.cache_append, key, **options)
        library.impl(QUANTIZED_APPEND, self.quantized_cache_append, key, **options)
        library.impl(ROTARY, self.rotary, key, **options)
        library.impl(QUANTIZE, self.quantize, key, **options)

    def cache_append(self, k_cache: Tensor, v_cache: Tensor, *arguments: Any) -> Tensor:
        return self.quantized_cache_append(k_cache, v_cache, None, None, *arguments)

    def quantized_cache_append(self, *arguments: Any) -> Tensor:
        call = Append(*arguments)
        check_append(call)
        if not (_fits(call.v) and self._serves(call.k)):
            return any_device.append(call)
        with torch.cuda.device_of(call.k):
            return self._kernels.append(call)

    def rotary(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        positions: Tensor,
        interleaved: bool = True,
        advance: bool = True,
    ) -> Tensor:
        check_rotary(x, cos, sin, positions)
        run = self._kernels.rotary if self._serves(x) else any_device.rotary
        with torch.cuda.device_of(x):
            return run(x, cos, sin, positions, interleaved, advance)

    def quantize(self, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        check_quantize(x, dtype)
        run = self._kernels.quantize if self._serves(x) else quantize
        with torch.cuda.device_of(x):
            return run(x, dtype)

    @cached_property
    def _kernels(self) -> Any:
        return import_module("sdpa._kernels.cache")

    def _serves(self, tokens: Tensor) -> bool:
        device = tokens.device
        if device not in self.faults:
            gpu = self.gpus.facts(device)
            if gpu is None or 0 < gpu.capability < 80 or why_no_triton():
                return False
        return _fits(tokens) and self.distrust(device, tokens.dtype) is None

    def find_fault(self, gpu: GpuFacts, device: torch.device, dtype: torch.dtype) -> str | None:
        """One append that takes every step: pages, rotary and quantisation."""
        generator = torch.Generator().manual_seed(0)
        k, v, cos, sin = (
            torch.randn(shape, generator=generator, device="cpu").to(device, dtype)
            for shape in ((2, 21, 3, 40), (2, 21, 3, 40), (32, 16), (32, 16))
        )
        lengths, table = (
            torch.tensor(numbers, dtype=torch.int32, device=device)
            for numbers in ([3, 10], [[2, 0], [1, 3]])
        )

        def stored_by(append: Any) -> Tensor:
            caches = k.new_zeros((2, 4, 16, 3, 40), dtype=torch.int8)
            scales = k.new_zeros(caches.shape[:-1], dtype=torch.float32)
            stores = caches[0], caches[1], scales[0], scales[1]
            with torch.cuda.device_of(k):
                ends = append(Append(*stores, k, v, lengths, None, None, table, cos, sin))
            return torch.cat([(caches * scales[..., None]).flatten(), ends / 8])

        return mismatch("cache", stored_by(self._kernels.append), stored_by(any_device.append))


def _fits(tokens: Tensor) -> bool:
    sequences, length, heads, dim = tokens.shape
    return sequences > 0 and 0 < dim <= _LARGEST_DIM and 0 < length * heads < _MOST_ROWS


TRITON_CACHE = TritonCache("Triton code for KV caches")
_library = torch.library.Library("sdpa", "FRAGMENT")
TRITON_CACHE.register(_library, "CUDA")
