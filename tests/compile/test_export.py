"""Every public function under torch.export, saved and loaded again."""

import io
import subprocess
import sys

import pytest
import torch
from torch.export import Dim

import sdpa
from sdpa import flash_attn
from tests.support import oracle
from tests.support.compare import assert_close, randn
from tests.support.every_function import LENGTHS, assert_same_as_eager, dense, everything, inputs


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def export(function, tensors, free_dims, strict=False):
    return torch.export.export(
        Function(function), tuple(tensors), dynamic_shapes=(tuple(free_dims),), strict=strict
    )


def export_with_free_lengths(function, strict=False):
    rows, keys = Dim("rows", min=2), Dim("keys", min=2)
    free_dims = {1: rows}, {1: keys}, {1: keys}, {0: rows, 1: keys}
    return export(function, inputs(*LENGTHS[0]), free_dims, strict)


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file).module()


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_reloaded_program_serves_every_length_and_has_gradients(strict):
    program = reloaded(export_with_free_lengths(everything, strict))
    for lengths in LENGTHS[1:]:
        assert_same_as_eager(program, everything, inputs(*lengths))


def test_another_process_only_has_to_import_sdpa(tmp_path, request):
    tensors = inputs(*LENGTHS[1])
    torch.export.save(export_with_free_lengths(dense).run_decompositions(), tmp_path / "dense.pt2")
    torch.save((tensors, dense(*tensors)), tmp_path / "case.pt")
    script = (
        "import sys, torch, sdpa\n"
        "tensors, want = torch.load(sys.argv[1] + '/case.pt')\n"
        "program = torch.export.load(sys.argv[1] + '/dense.pt2').module()\n"
        "torch.testing.assert_close(program(*tensors), want)\n"
    )
    subprocess.run(
        [sys.executable, "-c", script, tmp_path], cwd=request.config.rootpath, check=True
    )


def _causal(query, key, value, bias):
    return sdpa.attention(query, key, value, causal=True)


def _masked(query, key, value, bias):
    return sdpa.scaled_dot_product_attention(query, key, value, bias, is_causal=True)


def _flash(query, key, value, bias):
    transposed = [tensor.transpose(1, 2) for tensor in (query, key, value)]
    return flash_attn.flash_attn_func(*transposed, causal=True).transpose(1, 2)


def _unbatched(query, key, value, bias):
    return sdpa.attention(query[0], key[0], value[0], mask=bias)


STEPS = {
    _causal: lambda q, k, v, bias: oracle.attention(q, k, v, causal=True),
    _masked: lambda *tensors: oracle.scaled_dot_product_attention(*tensors, is_causal=True),
    _flash: lambda q, k, v, bias: oracle.attention(q, k, v, causal=True),
    _unbatched: lambda q, k, v, bias: oracle.attention(q[0], k[0], v[0], mask=bias),
}


def over_filled_part(step):
    def attend(query, key, value, bias, length):
        keys = length.item()
        torch._check(keys >= 1)
        torch._check(keys <= key.shape[2])
        return step(query, key[:, :, :keys], value[:, :, :keys], bias[:, :keys])

    return attend


def cache(capacity, length):
    caches = randn(2, 3, capacity, 8), randn(2, 3, capacity, 8)
    return randn(2, 3, 4, 8), *caches, randn(4, capacity), torch.tensor(length)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("step", STEPS)
def test_a_key_length_read_from_data(step, strict):
    """The capacities are separate symbols, so the tracer cannot tell that the slices agree."""
    free_dims = None, {2: Dim.DYNAMIC}, {2: Dim.DYNAMIC}, {1: Dim.DYNAMIC}, None
    program = reloaded(export(over_filled_part(step), cache(9, 5), free_dims, strict))
    for tensors in (cache(9, 1), cache(20, 13), cache(6, 6)):
        assert_close(program(*tensors), over_filled_part(STEPS[step])(*tensors))
    with pytest.raises(RuntimeError, match="<="):
        program(*cache(9, 10))


def test_slices_that_disagree_raise_when_the_program_runs():
    free_dims = None, {2: Dim.DYNAMIC}, {2: Dim.DYNAMIC}, None, None
    program = export(over_filled_part(_causal), cache(9, 5), free_dims).module()
    query, key, value, bias, length = cache(9, 7)
    with pytest.raises(RuntimeError, match="value must have shape"):
        program(query, key, value[:, :, :6], bias, length)


@pytest.mark.parametrize("step", [_masked, _flash])
def test_a_key_length_read_from_data_compiles_both_ways(step):
    attend = over_filled_part(step)
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    *tensors, length = cache(9, 5)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert_same_as_eager(
            lambda *given: compiled(*given, length), lambda *given: attend(*given, length), tensors
        )
