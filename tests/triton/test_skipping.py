"""Tiles that a mask or a block mask hides are neither read nor multiplied."""

import math

import pytest
import torch

import sdpa
from sdpa._kernels.configs import SMALLEST
from tests.support.compare import F32, leaf
from tests.support.conformance.backend import Backend
from tests.support.conformance.checks import check
from tests.support.conformance.functions import block_mask, check_functions, states_of
from tests.support.inputs import as_mask, qkv

BACKEND = Backend("triton", "triton", dtypes=(F32,), complete=True)
TILE = SMALLEST.rows
PRODUCTS_FORWARD, PRODUCTS_BACKWARD = 2, 7


def scores_of(tiles):
    """A mask that shows about half of each of `tiles`, but never the first score."""
    shown = tiles.repeat_interleave(TILE, 2).repeat_interleave(TILE, 3)
    shown = shown & (torch.rand(shown.shape) < 0.5)
    shown[:, :, ::TILE, ::TILE] = False
    return shown


def check_hidden_by(how, inputs, shown, **options):
    if how in ("bool", "-inf"):
        return check(BACKEND, *inputs, mask=as_mask(shown, how), **options)

    def mask_mod(t, b, h, i, j):
        return shown[b % shown.size(0), h % shown.size(1), i, j]

    blocks = {"mask_mod": mask_mod, "states": states_of(shown, how), "block_size": how}
    return check_functions(BACKEND, *inputs, **blocks, **options)


@pytest.mark.parametrize("how", ["bool", "-inf", (TILE, TILE), (2, 4)], ids=str)
@pytest.mark.parametrize("shared", [pytest.param((1, 1), marks=pytest.mark.slow), (2, 2)], ids=str)
def test_only_the_tiles_that_show_are_multiplied(how, shared, products):
    tiles = torch.rand(*shared, 2, 3) < 0.4
    inputs = qkv(2 * TILE, 3 * TILE, batch=2, heads=2, kv_heads=1)
    check_hidden_by(how, inputs, scores_of(tiles))
    count = tiles.expand(2, 2, -1, -1).sum()
    assert 0 < len(products) == count * (PRODUCTS_FORWARD + PRODUCTS_BACKWARD)


@pytest.mark.parametrize("how", ["bool", (TILE, TILE)], ids=str)
def test_a_window_and_a_mask_both_skip(how, products):
    tiles = (torch.arange(5) % 2 == 0).expand(1, 1, 5, 5)
    check_hidden_by(how, qkv(5 * TILE, 5 * TILE, heads=1), scores_of(tiles), window=(TILE, 0))
    assert len(products) == tiles.tril().triu(-1).sum() * (PRODUCTS_FORWARD + PRODUCTS_BACKWARD)


@pytest.mark.parametrize("how", ["bool", (1, TILE)], ids=str)
def test_decode_skips_what_no_head_of_a_group_sees(how, products, launches):
    tiles = torch.rand(1, 4, 1, 33) < 0.1
    inputs = qkv(3, 33 * TILE, heads=4, kv_heads=2)
    check_hidden_by(how, inputs, scores_of(tiles)[:, :, :3], wrt=())
    assert launches[-1][0] == "combine"
    assert len(products) == tiles.view(2, 2, -1).any(1).sum() * PRODUCTS_FORWARD


@pytest.mark.parametrize("how", ["bool", "-inf", "blocks"])
def test_hidden_keys_may_hold_anything(how, launches):
    query, key, value = qkv(20, 384, heads=1)
    shown = (torch.arange(384) // 128 != 1).expand(1, 1, 20, -1)
    if how == "blocks":
        blocks = block_mask(states_of(shown, (128, 128)), lambda b, h, i, j: j >= 0, 128, (20, 384))
        options = {"block_mask": blocks}
    else:
        options = {"mask": as_mask(shown, how)}

    def results(filler):
        hidden = ~shown[0, 0, 0, :, None]
        leaves = [leaf(query), *[leaf(each.masked_fill(hidden, filler)) for each in (key, value)]]
        out = sdpa.attention(*leaves, **options)
        return out, *torch.autograd.grad(out.sin().sum(), leaves)

    assert all(map(torch.equal, results(math.nan), results(0.0)))


def test_a_list_may_be_longer_than_a_step_of_packing(products):
    tiles = (torch.arange(270) % 67 == 1).view(1, 1, 1, -1)
    check_hidden_by("bool", qkv(1, 270 * TILE, heads=1), scores_of(tiles)[:, :, :1], wrt=())
    assert len(products) == tiles.sum() * PRODUCTS_FORWARD


def test_lists_under_a_window_do_not_grow_with_the_keys(launches):
    def marks(keys):
        launches.clear()
        sdpa.attention(*qkv(20, keys), mask=torch.rand(keys) < 0.5, window=(10, 0))
        return [grid for name, grid, _ in launches if name == "mark_tiles"]

    assert marks(500) == marks(5000) != []


@pytest.mark.parametrize("how", ["bool", (TILE, TILE)], ids=str)
def test_without_room_for_lists_every_tile_is_masked(how, products, monkeypatch):
    monkeypatch.setattr("sdpa._kernels.tile_lists._MOST_ENTRIES", 1)
    tiles = torch.eye(2, dtype=torch.bool)[None, None]
    check_hidden_by(how, qkv(2 * TILE, 2 * TILE, heads=1), scores_of(tiles))
    assert len(products) == tiles.numel() * (PRODUCTS_FORWARD + PRODUCTS_BACKWARD)
