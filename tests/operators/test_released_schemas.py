"""Exported programs store schemas, so a released one may only gain arguments with defaults."""

import pytest
import torch

import sdpa._backends.triton
import sdpa.distributed  # noqa: F401

ARGUMENTS = """
    Tensor query, Tensor key, Tensor value, float scale, Tensor? mask=None, SymInt window_left=-1,
    SymInt window_right=-1, bool bottom_right=False, SymInt diagonal=0, float softcap=0.,
    Tensor? alibi_slopes=None, Tensor? sinks=None, float dropout_p=0., Tensor? seed=None,
    SymInt batch_offset=0, SymInt head_offset=0, SymInt row_offset=0, SymInt key_offset=0,
    Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, SymInt max_rows=0, SymInt max_keys=0,
    Tensor? key_starts=None, Tensor? key_ends=None, Tensor? cache_index=None,
    Tensor? block_table=None, int num_splits=0, bool wide_results=False, bool deterministic=False,
    bool for_backward=False"""
FORWARD = f"{ARGUMENTS}) -> (Tensor out, Tensor row_max, Tensor row_sum)"
BACKWARD = f"""
    Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor row_max, Tensor row_sum,
    bool needs_mask_grad, {ARGUMENTS}) -> (Tensor grad_query, Tensor grad_key, Tensor grad_value,
    Tensor grad_mask, Tensor grad_sinks)"""
ON_RANKS = "str group_name, str backend, "
PLACED = "str op, str[] batch_groups, str[] head_groups, SymInt batch, SymInt heads, "
GROUP = "str group_name, SymInt group_size"
ALONG_DIM = f"SymInt dim, bool balanced, {GROUP}"

PAIRS = {
    "sdpa::attention": "",
    "sdpa::triton_attention": "",
    "sdpa_distributed::ring_attention": ON_RANKS,
    "sdpa_distributed::all_gather_attention": ON_RANKS,
    "sdpa_distributed::head_shard_attention": ON_RANKS,
    "sdpa_distributed::placed_attention": PLACED,
}
RELEASED = [
    *[f"{name}_forward({prefix}{FORWARD}" for name, prefix in PAIRS.items()],
    *[f"{name}_backward({prefix}{BACKWARD}" for name, prefix in PAIRS.items()],
    """sdpa::rotary(Tensor x, Tensor rotary_cos, Tensor rotary_sin, Tensor positions,
        bool interleaved=True, bool advance=True) -> Tensor""",
    """sdpa::cache_append(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v,
        Tensor cache_seqlens, Tensor? cache_leftpad=None, Tensor? cache_batch_idx=None,
        Tensor? block_table=None, Tensor? rotary_cos=None, Tensor? rotary_sin=None,
        bool interleaved=True) -> Tensor""",
    f"sdpa_distributed::sharded_decode({ON_RANKS}{FORWARD}",
    f"sdpa_distributed::shard(Tensor x, {ALONG_DIM}) -> Tensor",
    f"sdpa_distributed::unshard(Tensor x, {ALONG_DIM}) -> Tensor",
    f"""sdpa_distributed::all_to_all(Tensor x, SymInt split_dim, bool split_balanced,
        SymInt join_dim, bool join_balanced, {GROUP}) -> Tensor""",
    "sdpa_distributed::all_reduce(Tensor x, str group_name) -> Tensor",
    "sdpa_distributed::replicate(Tensor x, str group_name) -> Tensor",
    f"""sdpa_distributed::all_gather_matmul(Tensor x, Tensor weight, {ALONG_DIM})
        -> (Tensor, Tensor)""",
    f"sdpa_distributed::matmul_reduce_scatter(Tensor x, Tensor weight, {ALONG_DIM}) -> Tensor",
]


@pytest.mark.parametrize("text", RELEASED, ids=lambda text: text.split("(")[0])
def test_a_released_schema_has_only_gained_defaults(text):
    released = torch._C.parse_schema(" ".join(text.split()))
    assert torch._C._get_schema(released.name, "").is_backward_compatible_with(released)
