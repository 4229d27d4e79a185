"""For torchrun: each form of sequence parallelism, on a new group of the backend that is named."""

import os
import sys

import torch
import torch.distributed as dist

from sdpa import distributed
from tests.support import oracle
from tests.support.compare import BF16, F64, assert_close, leaf
from tests.support.distributed.checks import FORMS, HEADS
from tests.support.inputs import qkv


def main(backend):
    device = torch.device("cpu")
    if backend == "nccl":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if backend == "nccl" else backend)
    torch.manual_seed(0)
    # With more keys than queries and a window, some ranks have nothing to send at first.
    inputs, options = qkv(24, 384, 64, BF16, heads=HEADS), {"causal": True, "window": (5, 0)}
    exact = [leaf(each, F64) for each in inputs]
    want = oracle.attention(*exact, **options)
    want.sum().backward()
    for form in FORMS:
        shards = [leaf(distributed.shard(each, 2).to(device)) for each in inputs]
        out = getattr(distributed, form)(*shards, **options)
        out.sum().backward()
        pairs = zip(shards, exact, strict=True)
        for got, whole in [(out, want), *[(own.grad, each.grad) for own, each in pairs]]:
            assert_close(got.detach().cpu(), distributed.shard(whole.detach(), 2), BF16, form)
    dist.destroy_process_group()
    print("This rank agrees with the oracle.")


if __name__ == "__main__":
    main(sys.argv[1])
