"""What NCCL asks beyond gloo, tested on gloo in its name. test_scripts.py runs NCCL itself."""

import os
from unittest import mock

import torch
import torch.distributed as dist

from sdpa.distributed import ring_attention
from sdpa.distributed._communication.channel import Channel
from tests.support.distributed.checks import ended_transfers, on_ranks, summed
from tests.support.inputs import qkv


@on_ranks(4)
def test_every_rank_joins_the_first_call_of_a_group(ranks):
    group, calls = dist.new_group(), []
    # The roll call is off, as it would not go through NCCL.
    with (
        mock.patch.object(Channel, "backends", {"cpu": "nccl"}),
        mock.patch.dict(os.environ, SDPA_ROLL_CALL="0"),
    ):
        for _ in range(2):
            with ended_transfers() as events:
                ring_attention(*qkv(2, 16), causal=True, window=(0, 0), group=group)
            calls.append([(event.step, event.kind) for event in events])
    assert calls[0] == [(0, "all_reduce"), *calls[1]]

    has_data = torch.tensor(any(event.bytes for event in events if event.step == 1))
    assert summed(has_data.int()) == 2, "the others should have only empty messages"
