"""What is measured. A workload's positional sizes are batch, heads, rows and head dim."""

from dataclasses import replace
from itertools import product

from bench.workload import Workload

BF16, FP16 = "bfloat16", "float16"


def _point(length: int = 1024, dim: int = 64, dtype: str = "float32") -> list[Workload]:
    """One point of a sweep, in each pass and causality. Short sequences come in batches."""
    return [
        Workload(max(4096 // length, 1), 4, length, dim, dtype=dtype, causal=causal, training=train)
        for train, causal in product([False, True], repeat=2)
    ]


SWEEPS = {
    "length": [w for length in (128, 512, 1024, 2048, 4096, 8192) for w in _point(length=length)],
    "dim": [w for dim in (32, 64, 128, 256) for w in _point(dim=dim)],
    "dtype": [w for dtype in ("float32", BF16, FP16) for w in _point(dtype=dtype)],
}


def long_decodes(cache_bytes: int) -> list[Workload]:
    """One new token for as many sequences as it takes to fill `cache_bytes`."""
    sequences = [
        Workload(1, 16, 1, 64, keys=8192, cached=True),
        Workload(1, 32, 1, 128, keys=8192, kv_heads=8, cached=True),
        Workload(1, 32, 1, 128, keys=8192, kv_heads=8, cached=True, dtype=BF16),
        Workload(1, 8, 1, 128, keys=65536, kv_heads=1, cached=True),
    ]
    return [replace(one, batch=-(-cache_bytes // one.kv_bytes)) for one in sequences]


# One narrow head, because time grows with the square of the length.
_MEMORY_LENGTHS = (1024, 4096, 16384, 65536)
MEMORY = {
    name: [Workload(1, 1, n, 32, causal=True, training=train, dropout_p=p) for n in _MEMORY_LENGTHS]
    for name, train, p in [("forward", False, 0), ("training", True, 0), ("dropout", True, 0.1)]
}

SUITE = {
    "forward": {
        "BERT-large": Workload(4, 16, 384, 64),
        "ViT-L/14": Workload(4, 16, 257, 64),
        "Whisper-base encoder": Workload(1, 8, 1500, 64),
        "MiniLM": Workload(16, 12, 128, 32),
        "GPT-2 medium": Workload(1, 16, 1024, 64, causal=True),
        "SmolLM2-135M": Workload(1, 9, 2048, 64, kv_heads=3, causal=True),
        "Qwen2.5-1.5B": Workload(1, 12, 2048, 128, kv_heads=2, causal=True),
    },
    "16-bit": {
        "BERT-large": Workload(4, 16, 384, 64, dtype=BF16),
        "Whisper-base encoder": Workload(1, 8, 1500, 64, dtype=FP16),
        "SmolLM2-135M": Workload(1, 9, 1024, 64, kv_heads=3, causal=True, dtype=FP16),
        "Llama-3-8B": Workload(1, 32, 1024, 128, kv_heads=8, causal=True, dtype=BF16),
    },
    "masked": {
        "BERT-base, padded batch": Workload(8, 12, 384, 64, mask="padding"),
        "GPT-2, batch of prompts": Workload(4, 12, 640, 64, mask="left padding"),
        "Sliding window": Workload(1, 8, 1536, 128, kv_heads=2, mask="window"),
        "Packed documents": Workload(1, 9, 2048, 64, kv_heads=3, mask="documents"),
    },
    "decode": {
        "GPT-2, 8 sequences": Workload(8, 12, 1, 64, keys=1000, cached=True),
        "SmolLM2-135M": Workload(1, 9, 1, 64, keys=4096, kv_heads=3, cached=True),
        "Llama-3-8B": Workload(1, 32, 1, 128, keys=6000, kv_heads=8, cached=True),
        "Qwen2.5-7B": Workload(1, 28, 1, 128, keys=16384, kv_heads=4, cached=True, dtype=BF16),
        "Gemma-2B": Workload(1, 8, 1, 256, keys=8192, kv_heads=1, cached=True),
        "Five draft tokens": Workload(1, 12, 5, 128, keys=4096, kv_heads=2, cached=True),
    },
    "training": {
        "BERT-base": Workload(2, 12, 512, 64, training=True),
        "ViT-B/16": Workload(8, 12, 197, 64, training=True),
        "SmolLM2-135M": Workload(1, 9, 1024, 64, kv_heads=3, causal=True, training=True),
        "Qwen2.5-1.5B": Workload(
            1, 12, 1024, 128, kv_heads=2, causal=True, training=True, dtype=BF16
        ),
    },
    "dropout-and-bias": {
        "GPT-2": Workload(2, 12, 768, 64, causal=True, training=True, dropout_p=0.1),
        "BERT-base": Workload(4, 12, 256, 64, mask="padding", training=True, dropout_p=0.1),
        "T5-base": Workload(2, 12, 512, 64, mask="bias", training=True),
        "Swin-T windows": Workload(128, 3, 49, 32, mask="bias", training=True),
    },
    "tiny": {
        "GPT-2, 8th token": Workload(1, 12, 1, 64, keys=8, cached=True),
        "SmolLM2-135M, 64th token": Workload(1, 9, 1, 64, keys=64, kv_heads=3, cached=True),
        "MiniLM, one short query": Workload(1, 12, 12, 32),
    },
    "awkward": {
        "Odd length": Workload(3, 5, 333, 64),
        "One past a power of two": Workload(1, 12, 1025, 64, causal=True),
        "SigLIP-400M": Workload(1, 16, 729, 72),
        "Phi-2": Workload(1, 32, 700, 80, causal=True),
        "Phi-3-mini": Workload(1, 32, 600, 96, causal=True),
        "Gemma-2B": Workload(1, 8, 1000, 256, kv_heads=1, causal=True),
        "Stable Diffusion cross-attention": Workload(2, 8, 4096, 40, keys=77),
        "Four image-prompt keys": Workload(2, 10, 4096, 64, keys=4),
    },
}
