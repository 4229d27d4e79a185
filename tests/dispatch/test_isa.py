"""The choice of instruction set at import."""

import os
import subprocess
import sys
import warnings

import pytest
import torch

import sdpa
from sdpa import _C
from sdpa._backends.cpu import CPU, dtypes_left_to_torch, select_isa


def test_the_variable_is_read_at_import():
    script = "import sdpa; print(sdpa._C.cpu_isa())"
    environment = os.environ | {"SDPA_CPU_ISA": "portable"}
    command = [sys.executable, "-c", script]
    assert subprocess.check_output(command, env=environment, text=True).strip() == "portable"


def test_a_bad_value_names_the_good_ones(monkeypatch):
    monkeypatch.setenv("SDPA_CPU_ISA", "mmx")
    with pytest.raises(RuntimeError, match=r"SDPA_CPU_ISA must be one of .*portable.*got 'mmx'"):
        select_isa()


@pytest.mark.parametrize("available, count", [(["portable"], 1), (["avx2", "portable"], 0)])
def test_only_a_cpu_without_a_fast_path_is_warned(monkeypatch, available, count):
    monkeypatch.delenv("SDPA_CPU_ISA", raising=False)
    monkeypatch.setattr(_C, "cpu_isas", lambda: available)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        select_isa()
    assert ["portable kernels" in str(warning.message) for warning in caught] == [True] * count


@pytest.mark.parametrize(
    "isas, float16_tiles, variable, want",
    [
        (["avx512bf16", "avx512"], False, "", ()),
        (["amx", "avx512"], False, "", ()),
        (["amx", "avx512"], True, "", (torch.float16,)),
        (["amx", "avx512"], True, "amx", ()),
    ],
)
def test_which_dtypes_are_left_to_torch(monkeypatch, isas, float16_tiles, variable, want):
    assert isinstance(torch.cpu._is_amx_fp16_supported(), bool)
    monkeypatch.setenv("SDPA_CPU_ISA", variable)
    monkeypatch.setattr(_C, "cpu_isas", lambda: isas)
    monkeypatch.setattr("sdpa._backends.cpu.has_float16_tiles", lambda: float16_tiles)
    assert dtypes_left_to_torch() == want


def test_with_amx_fp16_pytorch_keeps_only_what_it_fuses(monkeypatch):
    monkeypatch.setattr(CPU, "left_to_torch", (torch.float16,))
    q, k, v = torch.randn(3, 1, 2, 70, 16, dtype=torch.float16)

    def backend(*inputs, **options):
        return sdpa.explain(*inputs, **options).backend

    assert "AMX" in sdpa.explain(q, k, v, causal=True).reasons["cpu"]
    assert backend(q, k, v, mask=torch.ones(70, 70, dtype=torch.bool)) == "torch"
    stock = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    assert torch.equal(sdpa.scaled_dot_product_attention(q, k, v), stock)

    assert backend(q.float(), k.float(), v.float()) == "cpu"
    assert backend(q, k, v[..., :8]) == "cpu"
    assert backend(q, k, v.mT.contiguous().mT) == "cpu"
    assert backend(q.clone().requires_grad_(), k, v, mask=torch.zeros(70, 70)) == "cpu"
    for options in ({"dropout_p": 0.1}, {"window": (8, 0)}, {"softcap": 5.0}):
        assert backend(q, k, v, **options) == "cpu"
    with sdpa.backend("cpu"):
        assert backend(q, k, v) == "cpu"
