"""A tiny model and inputs for any of transformers' model types, guessed from their names."""

import inspect
import math
import re
from functools import partial

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto import modeling_auto

VOCABULARY, IMAGE, MEL_BINS, LENGTH = 128, 32, 16, 12
MOST_INPUTS = 400_000

# A size whose name fits a pattern shrinks to the first such pattern's value.
SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(qk_(no|ro)pe_head|rotary)_dim": 8,
    r"mamba_d_head|mamba_head_?dim": 32,
    r"mamba_d_ssm": 128,
    r"(\w+_)?head_(dim|size)|d_kv|d_head|kv_channels": 16,
    r"(\w+_)?(key_value|kv)_heads": 2,
    r"(\w+_)?heads?": 4,
    r"(\w+_)?(intermediate|ffn|ffn_hidden|mlp|ff)_(size|dim)(_\w+)?|d_ff|dff|[dn]_inner": 32,
    r"(\w+_)?(hidden|embed|embedding|emb|projection)_(size|dim)|d_model|n_embd|dim|d_embed": 64,
    r"condition_dim|upsample_groups|upsample_initial_channel|output_channels": 64,
    r"\w+_lora_rank|(\w+_)?(state_size|d_state)|(mamba_|attention_)?chunk_size": 16,
    r"(num|n|moe_num)_(local_|routed_)?experts|num_filters|num_frames|frames_per_clip": 4,
    r"num_experts_per_tok(en)?|moe_(top)?k|top_k_experts|index_kpool": 2,
    r"n_group|topk_group|n_groups|mamba_n_groups|first_k_dense_replace|n_shared_experts": 1,
    r"sliding_window(_size)?|index_topk": 6,
    r"local_attention|patch_size|num_queries|hidden_size_per_layer_input|laurel_rank": 8,
    r"image_size|crop_size": IMAGE,
    r"num_mel_bins": MEL_BINS,
    r"max_source_positions|codebook_size": 32,
    r"max_position_embeddings|n_positions": 512,
}
# Some configs leave these None, though their models need them.
NEEDED = (
    r"head_dim|vocab_size|num_key_value_heads|moe_intermediate_size|top_k_experts"
    r"|num_experts(_per_tok)?|n_(routed|shared)_experts"
)
DEPTH = r"(num|n)_(\w+_)?layers?|\w*(en|de)coder_layers|depth"
NOT_DEPTH = r"num_(feat_extract|kv_shared|dense|mtp|nextn_predict|adapter)_layers"
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16, 32, 64], "depths": [1, 1, 1, 1]}
SWIN = {"embed_dim": 16, "num_heads": [2, 2, 2, 2], "image_size": 64, "window_size": 2}
# What no name tells.
SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "indexed_attention"]},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "sam_prompt_encoder": {"mask_input_channels": 4},
    "xmod": {"default_language": "en_XX"},
} | dict.fromkeys(["swin", "swinv2", "donut-swin", "maskformer-swin"], SWIN)

_FIRST_TABLES = ["MODEL_FOR_CAUSAL_LM_MAPPING_NAMES", "MODEL_MAPPING_NAMES"]
_TABLES = [
    getattr(modeling_auto, name)
    for name in (*_FIRST_TABLES, *vars(modeling_auto))
    if re.fullmatch(r"MODEL_\w*MAPPING_NAMES", name)
]
MODEL_TYPES = sorted(set().union(*_TABLES).intersection(CONFIG_MAPPING.keys()))


def model_classes(kind):
    """The language model, if there is one, and the bare model."""
    names = [table[kind] for table in _TABLES if kind in table][: 1 + (kind in _TABLES[0])]
    names = dict.fromkeys(each if isinstance(each, str) else each[0] for each in names)
    return [getattr(transformers, name) for name in names if hasattr(transformers, name)]


def _size(name, otherwise=None):
    return next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), otherwise)


def _shrunk(name, value):
    if re.search(r"token_(id|index)$", name) and isinstance(value, int | list):
        fits = isinstance(value, int) and value < VOCABULARY
        return value if fits else VOCABULARY - 1 - sum(name.encode()) % 32
    if isinstance(value, dict):
        return {key: _shrunk(str(key), each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        each = {"conv_dim": 16, "tdnn_dim": 16, "depths": 1, "image_size": IMAGE}.get(name)
        return value if each is None else [each] * len(value)
    if value is None and re.fullmatch(NEEDED, name):
        return _size(name)
    return min(_size(name, value), value) if type(value) is int else value


def _tiny_like(config, layers, grouped):
    """What `config` derives from its sizes is derived again."""
    settings, depth = {}, getattr(config, "num_hidden_layers", None)
    declared = inspect.signature(type(config)).parameters
    for name, value in vars(config).items():
        if name not in declared:
            continue
        if name == "backbone_config" and "timm" in getattr(value, "model_type", ""):
            settings[name] = transformers.ResNetConfig(**RESNET, out_indices=value.out_indices)
        elif isinstance(value, PreTrainedConfig):
            settings[name] = _tiny_like(value, layers, grouped)
        elif type(value) is int and re.fullmatch(DEPTH, name) and not re.fullmatch(NOT_DEPTH, name):
            settings[name] = min(value, layers or value)
        elif name.endswith(("_types", "_type")) and isinstance(value, list) and len(value) == depth:
            kinds, count = list(dict.fromkeys(value)), min(depth, layers or depth)
            settings[name] = (kinds * count)[:count] if layers else value  # Each kind of layer.
        elif (small := _shrunk(name, value)) != value:
            settings[name] = small
    heads = vars(config).get("num_attention_heads")
    is_ungrouped = not grouped or vars(config).get("num_key_value_heads") == heads
    for name in settings:
        if name.endswith("num_key_value_heads") and is_ungrouped:
            settings[name] = min(heads or 4, 4)
    return type(config)(**settings | SETTINGS.get(config.model_type, {}))


def _tiny_config(kind, layers, grouped):
    return _tiny_like(CONFIG_MAPPING[kind](), layers, grouped)


def tiny_configs(kind):
    """Functions that may make a tiny config. Some types work only at their full depth."""
    return [partial(_tiny_config, kind, *each) for each in ((2, True), (4, False), (None, True))]


@torch.no_grad()
def randomise(model):
    """Stock initial weights give nearly even attention, or multiply its output by nearly zero."""
    for module in model.modules():  # These split a head's frequencies among an image's axes.
        if isinstance(getattr(module, "mrope_section", None), list) and hasattr(module, "inv_freq"):
            parts = torch.arange(len(module.inv_freq)).tensor_split(len(module.mrope_section))
            module.mrope_section = [len(part) for part in parts]
    for weight in filter(torch.is_floating_point, model.parameters()):
        if weight.dim() > 1 and weight.numel():
            weight.normal_(std=1 / math.sqrt(max(weight[0].numel(), 4)))
        else:
            weight.add_(torch.rand_like(weight) * (weight.abs() <= 0.01), alpha=0.3)
    return model


def _padding(length):
    return (torch.arange(length) < torch.tensor([[length], [length - length // 4]])).long()


def text():
    """Two texts, the second padded on the right."""
    return {"input_ids": torch.randint(4, 24, (2, LENGTH)), "attention_mask": _padding(LENGTH)}


def documents():
    """Two texts packed into one row, which transformers tells apart by their positions."""
    positions = torch.cat([torch.arange(LENGTH - 3), torch.arange(3)])[None]
    return {"input_ids": text()["input_ids"][:1], "position_ids": positions, "use_cache": False}


def _patches(config, takes):
    """Two images of 4 by 4 patches, as the encoders take them that pack all images in one row."""
    size = 3 * config.patch_size**2 * getattr(config, "temporal_patch_size", 1)
    name = "hidden_states" if "hidden_states" in takes else "pixel_values"
    return {name: torch.randn(32, size), "grid_thw": torch.tensor([[1, 4, 4]] * 2)}


def possible_inputs(model):
    """Batches of two that `model` might take, the fullest first."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    if "grid_thw" in takes and isinstance(getattr(config, "patch_size", None), int):
        return [_patches(config, takes)]
    vision = getattr(config, "vision_config", None) or config
    side = getattr(vision, "image_size", None) or 2 * IMAGE
    sides = (side, side) if isinstance(side, int) else tuple(side)[-2:]
    channels, frames = getattr(vision, "num_channels", 3), getattr(vision, "num_frames", 2)
    video = (2, frames, channels, *sides)
    shapes = {
        "pixel_values": [(2, channels, *sides), video],
        "pixel_values_videos": [video],
        "input_values": [(2, 4000), (2, 1, 4000), (2, 1024, MEL_BINS)],
        "input_features": [
            *((2, 64, bins) for bins in (MEL_BINS, 80, 128, 160)),
            (2, MEL_BINS, 64),
        ],
    }
    with_text, without = [], []
    for name in (each for each in shapes if each in takes):
        for shape in (each for each in shapes[name] if math.prod(each) <= MOST_INPUTS):
            alone = {name: torch.randn(shape)}
            with_text.append(alone | text())
            lengths = dict.fromkeys(shape[1:]) if name.startswith("input_") else ()
            without += [*(alone | {"attention_mask": _padding(each)} for each in lengths), alone]
    options = [each for each in (*with_text, text(), *without) if each.keys() <= takes.keys()]
    target = {"decoder_input_ids": text()["input_ids"]} if "decoder_input_ids" in takes else {}
    return [each | target for each in options]
