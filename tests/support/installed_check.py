"""Run by test_install.py in each environment: the installed library computes the right numbers.

It needs nothing but the library's own dependencies, and prints where it found the library.
"""

import runpy
from pathlib import Path

import torch

import sdpa

oracle = runpy.run_path(str(Path(__file__).with_name("oracle.py")))["attention"]


def with_gradients(attend, dtype, rows, **options):
    torch.manual_seed(0)
    shapes = (2, 4, rows, 24), (2, 2, 150, 24), (2, 2, 150, 24), (rows, 150)
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    out = attend(*inputs, **options)
    return [t.float() for t in (out, *torch.autograd.grad(out.square().sum(), inputs))]


def ours(query, key, value, mask, **options):
    return sdpa.attention(query, key, value, mask=mask, **options)


def exact(query, key, value, mask, **options):
    return oracle(query, key, value, mask=mask, **options)


def check(attend, rows, **options):
    got = with_gradients(attend, torch.float32, rows, **options)
    want = with_gradients(exact, torch.float64, rows, **options)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


def through_pytorch(*inputs):
    return torch.nn.functional.scaled_dot_product_attention(*inputs, enable_gqa=True)


torch.set_num_threads(2)
with sdpa.backend("cpu"):
    for isa in sdpa._C.cpu_isas():
        sdpa._C.select_cpu_isa(isa)
        check(ours, 1)
        check(ours, 100, window=(40, 3), softcap=5.0)  # The window travels as SymInt.
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    check(compiled, 100, window=(40, 3))

with sdpa.activate(), torch.profiler.profile() as profile:
    check(through_pytorch, 100)
ran = {event.name for event in profile.events()}
assert {"sdpa::attention_forward", "sdpa::attention_backward"} <= ran, ran

# An error must cross the stable ABI as an exception.
ones = torch.ones(1, 1, 4, 8)
try:
    torch.ops.sdpa.attention_forward(ones, ones, ones[:, :, :3], 1.0)
except RuntimeError as error:
    assert "value" in str(error), error
else:
    raise AssertionError("a value shorter than its key was accepted")

print(sdpa.__file__)
