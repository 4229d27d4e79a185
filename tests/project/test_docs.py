"""The docs tell the truth: their examples run, and the feature table agrees with the dispatcher."""

import re
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch

import sdpa
from gen.variants.cuda import HEAD_DIMS
from sdpa._backends.cuda import CUDA, Contents, CudaBackend
from sdpa._backends.gpu.backend import GpuBackend
from sdpa._backends.reference import REFERENCE
from sdpa._dispatch.ranking import BACKENDS, PREFERENCE
from sdpa.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from sdpa.flex_attention import create_block_mask
from tests.support.compare import BF16, F16, F32, F64, randn
from tests.support.imagined_gpu import imagined_gpu
from tests.support.triton.optional import needs_triton

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\[([^\]]*)\]\([^)]*\)")


def read(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(read(page))], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    """A page's `python` blocks run in order, in one namespace. Other fences are not run."""
    monkeypatch.chdir(tmp_path)
    text, namespace = read(page), {"__name__": "example"}
    try:
        for example in EXAMPLE.finditer(text):
            lines_above = "\n" * text.count("\n", 0, example.start(1))  # For true line numbers.
            exec(compile(lines_above + example[1], str(page), "exec"), namespace)
    finally:
        sdpa.deactivate()


def feature_table():
    """{feature: {backend: "yes" or "no"}}"""
    section = read(ROOT / "docs/api.md").split("### What each backend serves")[1].split("\n#")[0]
    lines = [line for line in section.splitlines() if line.startswith("|")]
    header, _, *rows = (
        [LINK.sub(r"\1", cell).strip(" `") for cell in line.strip("|").split("|")] for line in lines
    )
    return {feature: dict(zip(header[1:], cells, strict=True)) for feature, *cells in rows}


def learned(*shape, dtype=BF16):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def dense(dtype=BF16, kv_heads=2, dim=8, value_dim=8, **options):
    shapes = (1, 2, 3, dim), (1, kv_heads, 5, dim), (1, kv_heads, 5, value_dim)
    results = sdpa.attention(*(learned(*shape, dtype=dtype) for shape in shapes), **options)
    (results[1] if options.get("return_lse") else results).sum().backward()
    for option in options.values():
        assert not getattr(option, "requires_grad", False) or option.grad is not None


def packed(*key_shape, **options):
    tensors = learned(4, 2, 8), learned(*key_shape), learned(*key_shape)
    offsets = int32(0, 1, 4)
    flash_attn_varlen_func(*tensors, offsets, offsets, 3, 3, **options).sum().backward()


def cached(**options):
    (q, k, v), caches = randn(3, 1, 1, 2, 8, dtype=BF16), randn(2, 2, 4, 2, 8, dtype=BF16)
    flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=2, **options)


def quantized():
    values, scales = sdpa.quantize(randn(1, 2, 5, 8), torch.int8)
    query = randn(1, 2, 3, 8, dtype=BF16)
    sdpa.attention(query, values, values, key_scales=scales, value_scales=scales)


def nested(layout):
    parts = [randn(length, 2, 8, dtype=BF16) for length in (3, 5)]
    tensor = torch.nested.nested_tensor(parts, layout=layout).transpose(1, 2)
    tensor = tensor if layout == torch.jagged else tensor.contiguous()
    sdpa.attention(tensor, tensor, tensor)


USES = {
    "float16 and bfloat16": lambda: [dense(F16), dense(BF16)],
    "float32": lambda: dense(F32),
    "float64": lambda: dense(F64),
    "Head dims above 256, with gradients": lambda: dense(dim=264),
    "Causal, either alignment": lambda: [
        dense(causal=True, align=align) for align in ("top_left", "bottom_right")
    ],
    "Sliding window": lambda: dense(window=(1, 1)),
    "Grouped heads": lambda: dense(kv_heads=1),
    "Separate value dim": lambda: dense(value_dim=16),
    "Boolean mask": lambda: dense(mask=torch.rand(3, 5) < 0.7),
    "Additive mask, with its gradient": lambda: dense(mask=learned(3, 5)),
    "Dropout": lambda: dense(dropout_p=0.5),
    "Softcap": lambda: dense(softcap=2.0),
    "ALiBi": lambda: dense(alibi_slopes=torch.rand(2)),
    "Gradient of ALiBi slopes": lambda: dense(alibi_slopes=learned(2)),
    "Sinks, with their gradient": lambda: dense(sinks=learned(2)),
    "LSE, with its gradient": lambda: dense(return_lse=True),
    "Score functions and block masks": lambda: [
        dense(score_mod=lambda score, b, h, i, j: score + i - j),
        dense(block_mask=create_block_mask(lambda b, h, i, j: j <= i, None, None, 3, 5, "cpu")),
    ],
    "Variable lengths, with gradients": lambda: packed(4, 2, 8),
    "KV cache": cached,
    "Rotary embedding": lambda: cached(rotary_cos=torch.rand(4, 4), rotary_sin=torch.rand(4, 4)),
    "Batch index and left padding": lambda: cached(
        cache_batch_idx=int32(1), cache_leftpad=int32(1)
    ),
    "Paged cache": lambda: cached(block_table=int32([1, 0])),
    "8-bit keys and values": quantized,
    "Gradients through pages, unfused": lambda: packed(2, 4, 2, 8, block_table=int32([1], [0])),
    "Jagged nested tensors": lambda: nested(torch.jagged),
    "Strided nested tensors": lambda: nested(torch.strided),
}


@pytest.fixture
def gpus_at_hand():
    """The GPU backends judge CPU tensors, as in a full build. The reference does their sums."""
    built = CudaBackend(CUDA.name, CUDA.operators, Contents((F16, BF16), HEAD_DIMS, (80,)))
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(BACKENDS, {built.name: built}))
        for backend in BACKENDS.values():
            if isinstance(backend, GpuBackend):
                stack.enter_context(imagined_gpu(backend))
                stack.enter_context(mock.patch.object(backend, "run", REFERENCE.run))
        yield


def serves(backend, use):
    try:
        with sdpa.backend(backend):
            use()
    except RuntimeError as error:
        if "forced backend cannot serve" not in str(error):
            raise
        return "no"
    return "yes"


def test_the_feature_table_has_every_feature_and_the_backends_in_order():
    table = feature_table()
    assert list(table) == list(USES)
    assert list(table["Dropout"]) == [backend.name for backend in PREFERENCE]


@needs_triton
@pytest.mark.parametrize("feature", USES)
def test_the_feature_table_agrees_with_the_dispatcher(feature, gpus_at_hand):
    claims = feature_table()[feature]
    assert {backend: serves(backend, USES[feature]) for backend in claims} == claims


def anchors(page):
    headings = re.findall(r"^#+ (.*)", read(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
