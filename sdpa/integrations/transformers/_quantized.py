"""8-bit keys or values, which pass for the model's own dtype wherever ours is not the attention."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from sdpa._api.quantization import quantize
from sdpa._compat.subclasses import WRAPPERS, make_wrapper
from sdpa.integrations.transformers._on_demand import OnDemand

_SCALE_BYTES = 4


class QuantizedStates(OnDemand):
    """`(batch, heads, tokens, dim)` states. Any operation of PyTorch's sees them dequantised.

    What a cache does to select tokens and beams keeps them as they are.
    """

    # Each token's scale and then its values, so that one copy or one index moves both.
    records: Tensor
    byte_dtype: torch.dtype

    def __new__(cls, records: Tensor, byte_dtype: torch.dtype, dtype: torch.dtype, dim: int) -> Any:
        WRAPPERS.require()
        states = make_wrapper(cls, (*records.shape[:3], dim), dtype=dtype, device=records.device)
        states.records, states.byte_dtype = records, byte_dtype
        return states

    @classmethod
    def of(cls, states: Tensor, byte_dtype: torch.dtype) -> "QuantizedStates":
        if isinstance(states, cls):
            return states
        (values, scales), dim = quantize(states, byte_dtype), states.shape[3]
        values = values.view(torch.uint8)
        if dim % _SCALE_BYTES:
            values = pad(values, (0, -dim % _SCALE_BYTES))
        records = torch.cat([scales.unsqueeze(3).view(torch.uint8), values], 3)
        return cls(records, byte_dtype, states.dtype, dim)

    def holding(self, records: Tensor) -> "QuantizedStates":
        return QuantizedStates(records, self.byte_dtype, self.dtype, self.shape[3])

    def values_and_scales(self) -> tuple[Tensor, Tensor]:
        values = self.records.narrow(3, _SCALE_BYTES, self.shape[3]).view(self.byte_dtype)
        return values, self.records.view(torch.float32).select(3, 0)

    def plain(self) -> Tensor:
        values, scales = self.values_and_scales()
        return values.float().mul_(scales.unsqueeze(3)).to(self.dtype)

    def __getitem__(self, index: Any) -> Tensor:
        match index:
            case (Tensor() | list() | slice(), last) if last is Ellipsis:
                selected = self.records[index]
            case (first, slice(), slice() as last) if first is Ellipsis and last == slice(None):
                selected = self.records[index]
            case (slice(), slice(), slice(), slice() as last) if last == slice(None):
                selected = self.records[index]
            case _:
                return self.plain()[index]
        return self.holding(selected) if selected.dim() == 4 else self.plain()[index]

    def index_select(self, dim: Any, index: Tensor) -> Tensor:
        if dim != 0:
            return self.plain().index_select(dim, index)
        return self.holding(self.records.index_select(0, index))

    def repeat_interleave(self, repeats: Any, dim: Any = None, **options: Any) -> Tensor:
        if dim != 0:
            return self.plain().repeat_interleave(repeats, dim, **options)
        return self.holding(self.records.repeat_interleave(repeats, 0, **options))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.holding(self.records.clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return QuantizedStates, (self.records, self.byte_dtype, self.dtype, self.shape[3])

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if op.name().partition(".")[0].endswith("_") and type(args[0]) is cls:
            raise RuntimeError(f"8-bit keys and values cannot be changed in place, got {op}")
        return super().__torch_dispatch__(op, types, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedStates(shape={tuple(self.shape)}, dtype={self.byte_dtype})"


class WithoutGradient(torch.autograd.Function):
    """Gives `widened`, and raises if a gradient comes back for the `states` that went into it."""

    @staticmethod
    def forward(ctx: Any, widened: Tensor, states: Tensor) -> Tensor:
        return widened.view_as(widened)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError("an 8-bit GrowingCache has no gradient: train with use_cache=False")
