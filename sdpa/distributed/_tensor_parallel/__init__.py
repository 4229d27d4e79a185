"""A layer whose heads are split across the ranks, and the matrix products that it overlaps."""

# Pickles of a whole model name the class by this package.
from sdpa.distributed._tensor_parallel.layer import TensorParallelAttention

__all__ = ["TensorParallelAttention"]
