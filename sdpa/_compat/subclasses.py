"""What a tensor subclass without memory of its own is made of."""

from sdpa._compat.probes import Feature

WRAPPERS = Feature("a tensor that is built on demand")
make_wrapper = WRAPPERS.needs("torch:Tensor._make_wrapper_subclass")
no_torch_function = WRAPPERS.needs("torch:_C._disabled_torch_function_impl")
tree_map_only = WRAPPERS.needs("torch.utils._pytree:tree_map_only")
