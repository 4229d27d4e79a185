"""The element types that kernels are instantiated for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dtype:
    name: str
    enumerator: str  # In csrc/common/params.h.
    element: str  # The C++ type stored in tensors,
    accumulator: str  # and the one that sums are kept in.


FLOAT16 = Dtype("float16", "kFloat16", "Half", "float")
BFLOAT16 = Dtype("bfloat16", "kBFloat16", "BFloat16", "float")
FLOAT32 = Dtype("float32", "kFloat32", "float", "float")
FLOAT64 = Dtype("float64", "kFloat64", "double", "double")
DTYPES = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
