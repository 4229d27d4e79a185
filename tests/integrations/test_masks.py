"""The mask that is built on demand passes for eager attention's, wherever a program takes it."""

import copy
import io
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import AutoModel, masking_utils

import sdpa
from sdpa._backends.cpu import CPU
from sdpa._backends.cuda import CUDA, Contents, CudaBackend
from sdpa._dispatch.ranking import BACKENDS
from tests.support.compare import F16, assert_close
from tests.support.imagined_gpu import imagined_gpu
from tests.support.tiny_models import batch, eager_twin, tiny


def causal_mask(model, inputs):
    embeddings = model.get_input_embeddings()(inputs["input_ids"])
    return masking_utils.create_causal_mask(
        model.config, embeddings, inputs["attention_mask"], None
    )


def saved_and_loaded(mask):
    torch.save(mask, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


READERS = {
    "deepcopy": copy.deepcopy,
    "copy": copy.copy,
    "pickle": lambda mask: pickle.loads(pickle.dumps(mask)),
    "save": saved_and_loaded,
    "numpy": lambda mask: torch.from_numpy(mask.numpy()),
    "asarray": lambda mask: torch.from_numpy(np.asarray(mask)),
    "tolist": lambda mask: torch.tensor(mask.tolist()),
    "dlpack": torch.from_dlpack,
    "data": lambda mask: mask.data,
}


@pytest.mark.parametrize("reader", READERS)
def test_reading_gives_the_eager_mask(reader):
    model, inputs, read = tiny("llama"), batch("left"), READERS[reader]
    got, want = (read(causal_mask(each, inputs)) for each in (model, eager_twin(model)))
    assert torch.equal(got, want)


def test_a_copy_has_earlier_edits_and_not_later_ones():
    mask = causal_mask(tiny("llama"), batch())
    mask[..., 0] = 1
    duplicate = copy.deepcopy(mask)
    mask.numpy()[..., 0] = 2
    assert duplicate[..., 0].eq(1).all() and mask[..., 0].eq(2).all()


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("kind", ["gemma2", "bloom", "bert"])
@pytest.mark.parametrize("stand_ins", [FakeTensorMode, lambda: torch.device("meta")])
def test_tensors_without_values(stand_ins, kind, padded):
    with stand_ins(), sdpa.backend("cpu" if stand_ins is FakeTensorMode else "reference"):
        tokens = torch.ones(3, 13, dtype=torch.long)
        out = tiny(kind, AutoModel)(tokens, attention_mask=tokens if padded else None)[0]
    assert out.shape == (3, 13, 32)


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask, use_cache=False).logits


def exported(module, inputs, strict=False):
    free = {1: torch.export.Dim.DYNAMIC}
    return torch.export.export(module, inputs, dynamic_shapes=(free, free), strict=strict).module()


@pytest.mark.parametrize(
    ("trace", "length"),
    [
        pytest.param(lambda module, inputs: make_fx(module)(*inputs), 13, id="make_fx"),
        pytest.param(exported, 9, id="export"),
        pytest.param(lambda *given: exported(*given, True), 9, id="strict", marks=pytest.mark.slow),
    ],
)
def test_a_model_traced_without_padding_obeys_it_later(trace, length):
    model = tiny("gemma2", num_hidden_layers=1)
    traced = trace(Logits(model), tuple(batch().values()))
    inputs = batch("left", length)
    real = inputs["attention_mask"].bool()
    assert_close(traced(*inputs.values())[real], eager_twin(model)(**inputs).logits[real])


@pytest.mark.slow
def test_the_mask_as_an_input_of_an_exported_program():
    model, before, after = tiny("llama", num_hidden_layers=1), batch("left"), batch("right")
    given = before["input_ids"], causal_mask(model, before)
    program = torch.export.export(Logits(model), given).module()
    assert_close(program(after["input_ids"], causal_mask(model, after)), model(**after).logits)
    with pytest.raises(RuntimeError, match="strict export needs a plain mask"):
        torch.export.export(Logits(model), given, strict=True)


def test_padding_that_vmap_batches():
    model, inputs = tiny("llama"), batch("right")
    got = torch.vmap(Logits(model))(*(each[:, None] for each in inputs.values()))
    assert_close(got[:, 0], eager_twin(model)(**inputs).logits)


def assert_cuda_kernels_serve_unpadded_batches(kind, device):
    model = tiny(kind, AutoModel, hidden_size=256, initializer_range=0.05, head_dim=64)
    inputs, padded = (
        {name: each.to(device) for name, each in batch(side).items()} for side in (None, "right")
    )
    want = eager_twin(model).to(device)(**inputs)[0]
    with sdpa.backend("cuda"):
        assert_close(model.to(device, F16)(**inputs)[0], want)
        with pytest.raises(RuntimeError, match=r"cuda .*mask"):
            model(**padded)


@pytest.mark.parametrize("kind", ["gemma2", "bert"])
def test_a_mask_of_ones_is_dropped_on_an_imagined_gpu(kind):
    cuda = CudaBackend("cuda", CPU.operators, Contents((F16,), (64,), (80,)))
    with (
        mock.patch.dict(BACKENDS, cuda=cuda),
        imagined_gpu(cuda),
        mock.patch.object(torch.Tensor, "is_cpu", False),
    ):
        assert_cuda_kernels_serve_unpadded_batches(kind, "cpu")


@pytest.mark.gpu
@pytest.mark.skipif(
    not torch.cuda.is_available() or isinstance(CUDA.contents, str), reason="needs the CUDA kernels"
)
@pytest.mark.parametrize("kind", ["gemma2", "bert"])
def test_a_mask_of_ones_is_dropped_on_a_gpu(kind):
    assert_cuda_kernels_serve_unpadded_batches(kind, "cuda")
