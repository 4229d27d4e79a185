"""Attention across processes and machines, on `torch.distributed`. See docs/distributed.md."""

from sdpa.distributed._communication.collectives import shard, unshard
from sdpa.distributed._communication.errors import (
    PeerLostError,
    PeerTimeoutError,
    RankMismatchError,
)
from sdpa.distributed._communication.hooks import (
    register_collective_end_hook,
    register_collective_start_hook,
    register_process_group_hook,
)
from sdpa.distributed._flops import count_distributed_flops as _count_distributed_flops
from sdpa.distributed._sequence.attention import (
    all_gather_attention,
    all_to_all_attention,
    ring_attention,
)
from sdpa.distributed._sequence.decode import sharded_decode
from sdpa.distributed._tensor_parallel.layer import TensorParallelAttention
from sdpa.distributed._tensor_parallel.matmuls import (
    fused_all_gather_matmul,
    fused_matmul_reduce_scatter,
)

_count_distributed_flops()

__all__ = [
    "PeerLostError",
    "PeerTimeoutError",
    "RankMismatchError",
    "TensorParallelAttention",
    "all_gather_attention",
    "all_to_all_attention",
    "fused_all_gather_matmul",
    "fused_matmul_reduce_scatter",
    "register_collective_end_hook",
    "register_collective_start_hook",
    "register_process_group_hook",
    "ring_attention",
    "shard",
    "sharded_decode",
    "unshard",
]
