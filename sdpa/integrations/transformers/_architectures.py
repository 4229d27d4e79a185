"""The models that do not keep to transformers' attention interface, and what each needs."""

import sys
from functools import wraps
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from sdpa._compat.model_flags import is_eager_only

# transformers gives special treatment to names that contain "sdpa" or "flash".
NAME = "fused_attention"

# These negate their mask, which goes wrong with an additive one, even under eager attention.
_NEED_A_BOOLEAN_MASK = ("nemotron_asr_streaming_encoder",)


def needs_boolean_mask(config: PreTrainedConfig | None) -> bool:
    return config is not None and config.model_type in _NEED_A_BOOLEAN_MASK


def says_causal(layer: torch.nn.Module) -> bool:
    """The layer's `is_causal`, unless nothing reads that, as in BridgeTower, where it is wrong."""
    return getattr(layer, "is_causal", False) and not _has_eager_models_only(type(layer).__module__)


@torch.compiler.assume_constant_result
def _has_eager_models_only(file: str) -> bool:
    classes = [each for each in _names_in(file).values() if isinstance(each, type)]
    models = [c for c in classes if issubclass(c, PreTrainedModel) and c.__module__ == file]
    return bool(models) and all(map(is_eager_only, models))


def _names_in(file: str) -> dict[str, Any]:
    return getattr(sys.modules.get(file), "__dict__", {})


def prepare_models_as_they_load() -> None:
    """transformers has no hook for this, but asks the method below before it builds any layer."""
    stock = PreTrainedModel.get_correct_attn_implementation
    if hasattr(stock, "prepares_for_fused_attention"):
        return

    @wraps(stock)
    def choose(model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
        name = stock(model, *args, **kwargs)
        if name == NAME:
            _refuse_if_unsupported(model)
            _join_tables_of_layers(model)
        return name

    choose.prepares_for_fused_attention = True  # type: ignore[attr-defined]
    PreTrainedModel.get_correct_attn_implementation = choose  # type: ignore[method-assign,assignment]


def _refuse_if_unsupported(model: PreTrainedModel) -> None:
    config = model.config
    is_sparse = "indexed_attention" in (getattr(config, "layer_types", None) or ())
    if is_sparse and config.model_type.startswith("minimax_m3"):
        raise ValueError(
            f'{type(model).__name__} cannot use attn_implementation="{NAME}": its sparse layers '
            "give their mask only to transformers' own names. Call register(as_default=True), "
            "and load it without attn_implementation"
        )


def _join_tables_of_layers(model: PreTrainedModel) -> None:
    """Older models look their layers' class up by the name. Under ours they get the default's."""
    for file in {each.__module__ for each in type(model).__mro__}:
        for name, table in _names_in(file).items():
            if name.endswith("ATTENTION_CLASSES") and isinstance(table, dict) and "eager" in table:
                table.setdefault(NAME, table.get("sdpa", table["eager"]))
