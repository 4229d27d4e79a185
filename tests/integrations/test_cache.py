"""`GrowingCache` holds what `DynamicCache` does, and seldom copies."""

import copy
import random

import pytest
import torch
from transformers import AutoConfig, DynamicCache

from sdpa.integrations.transformers import GrowingCache
from tests.support.tiny_models import (
    WINDOW,
    assert_generates_alike,
    assert_trains_alike,
    batch,
    eager_twin,
    generate,
    tiny,
)

SLIDING, FULL = 0, 1


@pytest.fixture
def config():
    return AutoConfig.for_model("gemma2", num_hidden_layers=2, sliding_window=WINDOW)


def states(tokens, sequences=2):
    return torch.randn(sequences, 2, tokens, 4), torch.randn(sequences, 2, tokens, 6)


def assert_same_update(ours, theirs, new):
    for layer in (SLIDING, FULL):
        got, want = ours.update(*new, layer), theirs.update(*new, layer)
        torch.testing.assert_close(got, want, rtol=0, atol=0)
        assert ours.get_mask_sizes(1, layer) == theirs.get_mask_sizes(1, layer)


@pytest.mark.parametrize("recording", [False, True], ids=["basic", "speculative"])
@pytest.mark.parametrize("seed", range(2))
def test_any_mix_of_operations_matches_dynamic_cache(config, seed, recording):
    caches, choose = [GrowingCache(config), DynamicCache(config=config)], random.Random(seed)
    sequences = 2
    for _ in range(200):
        for cache in caches if recording else ():
            cache.activate_past_recording()
        tokens = choose.choice([1, 1, 1, 3, 70])
        with choose.choice([torch.no_grad] * 8 + [torch.inference_mode, torch.enable_grad])():
            assert_same_update(*caches, states(tokens, sequences))
        change, order = choose.randrange(30), torch.randperm(sequences)
        for index, cache in enumerate(caches):
            if change == 0:
                cache.reorder_cache(order)
            elif change == 1:
                cache.batch_repeat_interleave(2)
            elif change == 2:
                cache.batch_select_indices(slice(-1, None))
            elif change == 3:
                cache.reset()
            elif change == 4:
                caches[index] = copy.deepcopy(cache)
            elif change < 15 and recording:
                cache.crop(1 - tokens)
        sequences = {1: 2 * sequences, 2: 1}.get(change, sequences)


@pytest.mark.parametrize("with_config", [False, True])
@torch.no_grad()
def test_a_thousand_tokens_move_the_cache_a_few_times(config, with_config):
    cache = GrowingCache(config if with_config else None)
    keys = [cache.update(*states(1), FULL)[0] for _ in range(1000)]
    assert len({each.data_ptr() for each in keys}) <= 7
    assert all(torch.equal(each, keys[-1][:, :, :n]) for n, each in enumerate(keys, 1))


@torch.no_grad()
def test_a_prompt_gets_little_spare_room_and_later_tokens_more():
    cache, (prompt, token) = GrowingCache(), (states(2000), states(1))
    assert cache.update(*prompt, 0)[0].untyped_storage().nbytes() < 1.05 * prompt[0].nbytes
    keys = [cache.update(*token, 0)[0] for _ in range(1000)]
    assert len({each.data_ptr() for each in keys}) == 2


@torch.no_grad()
def test_cropping_moves_nothing():
    cache = GrowingCache()
    address = cache.update(*states(20), 0)[0].data_ptr()
    cache.crop(-5)
    assert cache.update(*states(9), 0)[0].data_ptr() == address


@torch.no_grad()
def test_a_window_keeps_little_memory_and_seldom_moves(config):
    cache = GrowingCache(config)
    cache.update(*states(5000), SLIDING)
    storages = [cache.update(*states(1), SLIDING)[0].untyped_storage() for _ in range(500)]
    assert max(storage.nbytes() for storage in storages) < states(100)[0].nbytes
    assert len({storage.data_ptr() for storage in storages}) < 10


@torch.no_grad()
def test_copies_grow_apart():
    cache = GrowingCache()
    cache.update(*states(3), 0)
    other, new = copy.deepcopy(cache), states(1)
    keys, _ = cache.update(*new, 0)
    other.update(*states(1), 0)
    assert torch.equal(keys[:, :, 3:], new[0])


@torch.no_grad()
def test_another_batch_size_raises_and_changes_nothing():
    cache = GrowingCache()
    cache.update(*states(3), 0)
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        cache.update(*states(1, sequences=1), 0)
    assert cache.get_seq_length() == 3


def test_a_model_in_place_of_its_config_raises():
    with pytest.raises(RuntimeError, match=r"config must be .* got Linear"):
        GrowingCache(torch.nn.Linear(1, 1))


def test_gradients_flow_through_the_cache():
    model, tokens = tiny("gemma2"), batch()["input_ids"]

    def in_pieces(each):
        cache = GrowingCache(model.config) if each is model else DynamicCache(config=model.config)
        return torch.cat([each(piece, cache=cache).logits for piece in tokens.split(5, 1)], 1)

    assert_trains_alike(model, eager_twin(model), in_pieces)


@pytest.mark.parametrize(
    "strategy", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=["beams", "speculative"]
)
def test_decoding_strategies(strategy):
    model, inputs = tiny("gemma2"), {"input_ids": torch.arange(2, 7).repeat(1, 3)}
    got = generate(model, inputs, cache=GrowingCache(model.config), **strategy)
    assert_generates_alike(got, generate(eager_twin(model), inputs, **strategy))
