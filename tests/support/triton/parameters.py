"""A program that launches every kernel on the stub driver, and prints the names of those checked.

What reaches the driver must be what the machine code reads, and all that the compiler assumed
about the arguments must be true.
"""

import ctypes
import re
import struct
import sys
from unittest import mock

import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.compiler import CompiledKernel
from triton.runtime.jit import mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

import sdpa
from bench import launch
from bench.stub_driver import stub_driver, watching
from sdpa._kernels import configs, repeats
from sdpa._kernels import launch as kernels
from sdpa._kernels.variants import Launch
from tests.support.compare import F16, leaf, randn
from tests.support.inputs import LAYOUTS, qkv
from tests.support.triton.candidates import candidate

FORMATS = {"i32": "i", "i64": "q", "fp32": "f", "u1": "?"}


def declared_sizes(kernel):
    """Of the parameters in its PTX, in bytes."""
    header = re.search(r"\.entry \w+\((.*?)\)", kernel.asm["ptx"], re.DOTALL)[1]
    found = re.findall(r"\.param .*?\.[bufs](\d+) .*?(?:\[(\d+)\])?,?$", header, re.MULTILINE)
    return [int(bits) // 8 * int(count or 1) for bits, count in found]


def leaves(types, arguments, path=()):
    for index, (type, argument) in enumerate(zip(types, arguments, strict=True)):
        if isinstance(type, tuple):
            yield from leaves(type, argument, (*path, index))
        else:
            yield (*path, index), type, argument


def unwrapped(constant):
    return constant.value if isinstance(constant, tl.constexpr) else constant


def expected_bytes(source, arguments):
    for path, type, argument in leaves(source.signature.values(), arguments):
        if type == "constexpr":
            assert unwrapped(argument) == unwrapped(source.constants[path]), path
        elif isinstance(argument, TensorDescriptor):
            assert type.endswith(f"{argument.block_shape}>"), path
            yield struct.pack("Q", argument.base.data_ptr())
            yield from (struct.pack("i", size) for size in argument.shape)
            yield from (struct.pack("q", stride) for stride in argument.strides)
        else:
            is_tensor = isinstance(argument, torch.Tensor)
            number = argument.data_ptr() if is_tensor else argument
            for _, divisor in source.attrs.get(path, ()):
                assert number % divisor == 0, path
            assert not is_tensor or type == mangle_type(argument), path
            yield struct.pack("Q" if is_tensor else FORMATS[type], number)
    yield from [bytes(8)] * 2  # Triton's two kinds of scratch memory.


def checked_launches(work):
    sent, received = [], []

    def send(kernel, grid, stream, *arguments):
        sent.append((kernel, grid, arguments))

    def receive(got):
        sizes = declared_sizes(sent[-1][0])
        values = [ctypes.string_at(got.parameters[at], size) for at, size in enumerate(sizes)]
        # The stub fills only the start of a tensor descriptor.
        received.append((got, [value[:8] for value in values]))

    # Triton passes the arguments of every launch to this method.
    with mock.patch.object(CompiledKernel, "launch_metadata", send), watching(receive):
        work()
    for (kernel, grid, arguments), (got, values) in zip(sent, received, strict=True):
        assert values == list(expected_bytes(kernel.src, arguments)), kernel.name
        threads = int(re.search(r"\.reqntid (\d+)", kernel.asm["ptx"])[1])
        assert got[:4] == (kernel.name, grid[0], threads, kernel.metadata.shared)
        yield kernel.name


def unaligned(like):
    return like.new_empty(like.numel() + 1)[1:].view_as(like)


def inference():
    query, key, value = qkv(20, 33, 16, F16)
    sdpa.attention(query, key, value, causal=True, scale=2)
    sdpa.attention(query, unaligned(key), value, causal=True)
    launch.cached_decode_step()()
    check_repeats(query, key, value)


def check_repeats(*first):
    """A launch that is repeated gets what a fresh one would, and keeps no tensor alive."""
    query, key, value = [each.clone() for each in first]
    out = torch.empty_like(query)

    def sent(*inputs, **options):
        launches = []
        with (
            mock.patch.object(kernels, "_new_output", return_value=out),
            mock.patch.object(Launch, "run", lambda each: launches.append(identity(each))),
            mock.patch.object(kernels, "describe", wraps=kernels.describe) as describe,
        ):
            sdpa.attention(*inputs, **{"causal": True, "scale": 2} | options)
        return launches, describe.called

    def identity(argument):
        if isinstance(argument, tuple):
            return tuple(map(identity, argument))
        return argument.data_ptr() if isinstance(argument, torch.Tensor) else unwrapped(argument)

    others = [
        ((query, key, value), {}),
        ((query, key, value), {"scale": 0.5}),
        ((query, key, value), {"window": (3, 0)}),
        ((query, key[:, :, 1:], value[:, :, 1:]), {}),
        ((query, key[:, :1], value[:, :1]), {}),
        ((query.bfloat16(), key.bfloat16(), value.bfloat16()), {}),
        ((query, unaligned(key), value), {}),
        *[((query, key, value), {"sinks": randn(2)})] * 2,
        ((query, key, value.transpose(1, 2).contiguous().transpose(1, 2)), {}),
    ]
    for index, (inputs, options) in enumerate(others):
        got, is_described = sent(*inputs, **options)
        with mock.patch.dict(repeats._launches, clear=True):
            assert sent(*inputs, **options) == (got, True), index
        assert is_described == (index > 0), index
    sdpa.attention(query, key, value, causal=True, scale=2)
    assert not any(map(torch.is_tensor, tree_leaves(repeats._launches)))


def everything_else():
    query, key, value = qkv(20, 32, 16, F16)
    launch.masked_decode()()
    sdpa.quantize(key, torch.int8)
    with candidate(-1):
        sdpa.attention(query, key, value, causal=True)
    for layout in LAYOUTS.values():
        sdpa.attention(query, layout(key), value)
    sdpa.attention(query, key.as_strided(key.shape, (2**33, *key.stride()[1:])), value)
    mask, bias = leaf(randn(20, 32)), leaf(randn(32))
    sdpa.attention(
        *map(leaf, (query, key, value)),
        mask=mask,
        dropout_p=0.1,
        sinks=randn(2),
        score_mod=lambda score, b, h, i, j: -0.3 * score + bias[j],
    ).sum().backward()
    torch.func.jvp(lambda x: sdpa.attention(x, key, value, softcap=5), (query,), (query,))


if __name__ == "__main__":
    with stub_driver(), mock.patch.object(configs, "choose", lambda *_: configs.SMALLEST):
        print(*sorted(set(checked_launches(globals()[sys.argv[1]]))))
