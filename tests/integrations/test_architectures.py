"""One model of each kind that does not keep to transformers' attention interface."""

import pytest
import torch
from transformers import AutoConfig, AutoModel, PreTrainedModel

from sdpa.integrations.transformers import register
from tests.support.architectures import randomise, tiny_configs
from tests.support.compare import assert_close
from tests.support.tiny_models import FUSED, KernelCalls, batch, eager_twin, tiny


def loaded(kind, implementation):
    torch.manual_seed(0)
    config = tiny_configs(kind)[0]()
    return randomise(AutoModel.from_config(config, attn_implementation=implementation)).eval()


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_causal_flag_that_nothing_else_reads_is_ignored(compiled):
    model = loaded("bridgetower", FUSED)
    layer, states = model.cross_modal_text_layers[0].attention, torch.randn(2, 5, 64)
    assert layer.self.is_causal
    got = (torch.compile(layer, backend="eager", fullgraph=True) if compiled else layer)(states)
    assert_close(got[0], eager_twin(layer)(states)[0])


def test_a_decoder_layer_that_is_called_without_a_mask_stays_causal():
    model, states = tiny("gemma2").model, torch.randn(2, 5, 32)
    rotation = model.rotary_emb(states, torch.arange(5)[None])
    with KernelCalls() as calls:
        model.layers[1](states, position_embeddings=rotation)
    assert [problem.window_right for problem in calls.problems] == [0]


def test_a_speech_encoder_that_negates_its_mask():
    kind, real = "nemotron_asr_streaming_encoder", torch.arange(64) < torch.tensor([[64], [40]])
    inputs = {"input_features": torch.randn(2, 64, 16), "attention_mask": real}
    assert_close(*(loaded(kind, name)(**inputs)[0] for name in (FUSED, "sdpa")))


def test_a_model_that_looks_its_layers_up_by_name():
    model, inputs = tiny("gpt_neo", attention_types=[[["global", "local"], 1]]), batch("right")
    assert_close(model(**inputs).logits, eager_twin(model)(**inputs).logits)
    assert type(loaded("sam_vision_model", FUSED).vision_encoder.layers[0].attn) is type(
        loaded("sam_vision_model", None).vision_encoder.layers[0].attn
    )


def test_a_model_that_withholds_its_mask_refuses_to_load():
    layers = {"num_hidden_layers": 1, "layer_types": ["indexed_attention"]}
    config = AutoConfig.for_model("minimax_m3_vl_text", **layers)
    with torch.device("meta"):
        model = AutoModel.from_config(config)
        with pytest.raises(ValueError, match=r"cannot use attn_implementation.*as_default=True"):
            model.set_attn_implementation(FUSED)
        assert model.config._attn_implementation == "sdpa"
        with pytest.raises(ValueError, match="cannot use attn_implementation"):
            AutoModel.from_config(config, attn_implementation=FUSED)


def test_registering_again_changes_nothing():
    before = PreTrainedModel.get_correct_attn_implementation
    register()
    assert PreTrainedModel.get_correct_attn_implementation is before
