"""Reading tensors on the host, which tracers and CUDA graphs do not allow."""

import torch
from torch import Tensor

from sdpa._compat.compiler import is_fake
from sdpa._compat.modes import is_tracing
from sdpa._compat.operators import is_recording_graph


def may_read(tensor: Tensor, query: Tensor) -> bool:
    """Whether a call on `query` may read `tensor`: it has values, and nothing would freeze them."""
    return not (
        torch.compiler.is_compiling()
        or is_tracing()
        or is_recording_graph()
        or tensor.is_meta
        or is_fake(tensor)
        or is_fake(query)
        or torch.func.debug_unwrap(tensor).dim() != tensor.dim()  # vmap hides a dimension.
        or (query.is_cuda and torch.cuda.is_current_stream_capturing())
    )
