"""A tensor-parallel layer beside the single-process layer that it splits."""

import torch
import torch.distributed as dist
from torch import nn

import sdpa
from sdpa.distributed import TensorParallelAttention, shard
from tests.support import oracle
from tests.support.compare import F32, F64, assert_close, leaf, randn
from tests.support.distributed.checks import kept_by_next_draw

EMBED, HEADS, KV_HEADS, DIM, BATCH, LENGTH = 20, 24, 12, 4, 2, 24


def assert_layer_like_one_process(
    sequence_parallel, wrap=lambda layer: layer, backend="cpu", rotate=None, **options
):
    """Output and gradients of `wrap(layer)`. A floating mask and the sinks get gradients too."""
    sizes = [(EMBED, HEADS * DIM), *[(EMBED, KV_HEADS * DIM)] * 2, (HEADS * DIM, EMBED)]
    linears = [nn.Linear(*each, dtype=F64) for each in sizes]
    shape = {"num_kv_heads": KV_HEADS, "head_dim": DIM, "bias": True}
    layer = TensorParallelAttention(EMBED, HEADS, sequence_parallel=sequence_parallel, **shape)
    layer.load_projections(*linears)
    x, grad = randn(BATCH, LENGTH, EMBED), randn(BATCH, LENGTH, EMBED)
    learned = [name for name in ("mask", "sinks") if getattr(options.get(name), "dtype", 0) == F32]
    exact = {**options, **{name: leaf(options[name], F64) for name in learned}}
    options.update({name: leaf(options[name]) for name in learned})
    if options.get("dropout_p"):
        exact["keep"] = kept_by_next_draw((BATCH, HEADS, LENGTH, LENGTH), options["dropout_p"])

    whole_x = leaf(x, F64)
    query, key, value = [f(whole_x).unflatten(2, (-1, DIM)).transpose(1, 2) for f in linears[:3]]
    query, key = (query, key) if rotate is None else rotate(query, key)
    want = linears[3](oracle.attention(query, key, value, **exact).transpose(1, 2).flatten(2))
    want.backward(grad.double())

    def own(tensor):
        return shard(tensor.detach(), 1) if sequence_parallel else tensor

    own_x = leaf(own(x))
    with sdpa.backend(backend):
        out = wrap(layer)(own_x, rotate=rotate, **options)
    out.backward(own(grad))

    assert_close(out, own(want))
    assert_close(own_x.grad, own(whole_x.grad), label="grad of x")
    for name in learned:
        assert_close(options[name].grad, exact[name].grad, label=f"grad of {name}")
    for kind in ("weight", "bias"):
        wanted = torch.cat([_own_part(getattr(each, kind).grad, 0) for each in linears[:3]])
        assert_close(getattr(layer, f"qkv_{kind}").grad, wanted, label=f"grad of qkv_{kind}")
    assert_close(layer.out_weight.grad, _own_part(linears[3].weight.grad, 1), label="out_weight")
    assert_close(layer.out_bias.grad, linears[3].bias.grad, label="grad of out_bias")


def _own_part(tensor, dim):
    return tensor.chunk(dist.get_world_size(), dim)[dist.get_rank()]
