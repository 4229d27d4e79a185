"""What `graphed` must know about memory and arguments. If any is missing, it records nothing."""

from operator import attrgetter

from sdpa._compat.probes import Feature

GRAPHS = Feature("recording graphs")

tree_flatten = GRAPHS.needs("torch.utils._pytree:tree_flatten")
tree_unflatten = GRAPHS.needs("torch.utils._pytree:tree_unflatten")
tree_leaves = GRAPHS.needs("torch.utils._pytree:tree_leaves")
tree_leaves_with_path = GRAPHS.needs("torch.utils._pytree:tree_leaves_with_path")
tree_map_only = GRAPHS.needs("torch.utils._pytree:tree_map_only")
keystr = GRAPHS.needs("torch.utils._pytree:keystr")
TorchDispatchMode = GRAPHS.needs("torch.utils._python_dispatch:TorchDispatchMode", object)

has_storage = GRAPHS.needs("torch:_C._has_storage")
storage_at = GRAPHS.needs("torch:_C._construct_storage_from_data_pointer")
# The references from C++, to a tensor and to the storage of a given `id_of_storage`.
tensor_use_count = GRAPHS.needs("torch:Tensor._use_count")
storage_use_count = GRAPHS.needs("torch:_C._storage_Use_Count")

# Only GPU builds have it, and only they call it.
_CUBLAS = Feature("recording CUDA graphs")
clear_cublas_workspaces = _CUBLAS.needs("torch:_C._cuda_clearCublasWorkspaces")

GRAPHS.needs("torch:UntypedStorage._cdata")
GRAPHS.needs("torch:Tensor._version")  # Without it, `changes_so_far` sees no write.
id_of_storage = attrgetter("_cdata")
