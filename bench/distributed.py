"""Times distributed attention beside one rank, and the fused matmuls beside their unfused forms.

    python -m bench.distributed

It starts its own one-thread gloo ranks on loopback, and needs an idle core for each.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from statistics import median, quantiles

import torch
import torch.distributed as dist
from torch import Tensor

import sdpa
from bench.measure import Contenders, take_turns
from sdpa import distributed
from sdpa.distributed._communication.channel import _all_gather, _reduce_scatter

HEADS, DIM = 8, 64
FORMS = ("ring_attention", "all_gather_attention", "all_to_all_attention")


def attention_contenders(tokens: int, backward: bool) -> Contenders:
    whole = list(torch.randn(4, 1, HEADS, tokens, DIM))
    shards = [distributed.shard(tensor, 2) for tensor in whole]

    def step(attend: Callable[..., Tensor], tensors: list[Tensor]) -> None:
        inputs = [tensor.detach().requires_grad_(backward) for tensor in tensors[:3]]
        with sdpa.backend("cpu"):
            out = attend(*inputs, causal=True)
        if backward:
            out.backward(tensors[3])

    # The other ranks sleep meanwhile, so the baseline has the machine to itself.
    alone = partial(step, sdpa.attention, whole) if dist.get_rank() == 0 else lambda: None
    forms = {form: partial(step, getattr(distributed, form), shards) for form in FORMS}
    # What the machine allows: cores that share a cache or a host slow each other down.
    own_heads = [tensor.tensor_split(dist.get_world_size(), 1)[dist.get_rank()] for tensor in whole]
    apart = partial(step, sdpa.attention, own_heads)
    return {"one rank": alone, "no communication": apart, **forms}


def all_gather_contenders(tokens: int, width: int) -> Contenders:
    """A layer's QKV projection."""
    ranks = dist.get_world_size()
    x, weight = torch.randn(tokens // ranks, width), torch.randn(width, 3 * width // ranks)

    def unfused() -> Tensor:
        gathered = x.new_empty(tokens, width)
        _all_gather(gathered, x)
        return gathered @ weight

    fused = partial(distributed.fused_all_gather_matmul, x, weight)
    return {"all-gather, then matmul": unfused, "fused_all_gather_matmul": fused}


def reduce_scatter_contenders(tokens: int, width: int) -> Contenders:
    """A layer's output projection."""
    ranks = dist.get_world_size()
    x, weight = torch.randn(tokens, width // ranks), torch.randn(width // ranks, width)

    def unfused() -> Tensor:
        out = x.new_empty(tokens // ranks, width)
        _reduce_scatter(out, x @ weight)
        return out

    fused = partial(distributed.fused_matmul_reduce_scatter, x, weight)
    return {"matmul, then reduce-scatter": unfused, "fused_matmul_reduce_scatter": fused}


def compare(title: str, contenders: Contenders, seconds: float) -> None:
    """Prints median times until the last rank is done, and speeds relative to the first's.

    On a shared host the medians understate scaling, since ranks wait for the slowest core. Each
    contender's fastest round is the nearest to an idle machine.
    """

    def on_all_ranks(call: Callable[[], object]) -> None:
        call()
        dist.barrier()

    timed = {name: partial(on_all_ranks, call) for name, call in contenders.items()}
    # Ranks must make equally many calls, so rank 0's warm-up decides for all.
    warm_up = take_turns(timed, rounds=1, warm_up=False)
    rounds = torch.tensor(max(3, int(seconds / sum(times[0] for times in warm_up.values()))))
    dist.broadcast(rounds, 0)
    samples = take_turns(timed, rounds=int(rounds), warm_up=False)
    if dist.get_rank() == 0:
        print(f"\n{title} ({int(rounds)} rounds)")
        (baseline, before), *others = samples.items()
        print(f"  {baseline:28} {1e3 * median(before):8.1f} ms")
        for name, after in others:
            low, _, high = quantiles([b / a for b, a in zip(before, after, strict=True)])
            speed, best = median(before) / median(after), min(before) / min(after)
            print(
                f"  {name:28} {1e3 * median(after):8.1f} ms  {speed:5.2f}x  "
                f"(quartiles {low:.2f} and {high:.2f}; fastest over fastest {best:.2f})",
                flush=True,
            )


def run_rank(rank: int, options: argparse.Namespace, folder: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=options.ranks, rank=rank)
    tokens, width, seconds = options.tokens, options.width, options.seconds
    if rank == 0:
        print(f"{options.ranks} one-thread gloo ranks on loopback, float32, {tokens} tokens")
    for backward, passes in ((False, "forward"), (True, "forward and backward")):
        title = f"Causal attention, {HEADS} heads of {DIM}, {passes}"
        compare(title, attention_contenders(tokens, backward), seconds)
    compare(f"QKV projection, width {width}", all_gather_contenders(tokens, width), seconds / 6)
    contenders = reduce_scatter_contenders(tokens, width)
    compare(f"Output projection, width {width}", contenders, seconds / 6)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--width", type=int, default=1024, help="of the matmuls' layer")
    parser.add_argument("--seconds", type=float, default=90, help="for each table of attention")
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (options, folder), options.ranks)


if __name__ == "__main__":
    main()
