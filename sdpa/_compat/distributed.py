"""What process groups do not tell in public."""

from datetime import timedelta

import torch
from torch.distributed import ProcessGroup

from sdpa._compat.probes import Feature, optional

group_named = Feature("sdpa.distributed").needs(
    "torch.distributed.distributed_c10d:_resolve_process_group"
)
_backend_for = optional("torch.distributed:ProcessGroup._get_backend", None)
_KNOWS_TIMEOUT = optional("torch.distributed:ProcessGroupGloo._Options._timeout", None) is not None


def gloo_timeout(group: ProcessGroup) -> timedelta | None:
    """The group's timeout as it is now, which gloo's own messages do not follow."""
    if _backend_for is None or not _KNOWS_TIMEOUT:
        return None
    return _backend_for(group, torch.device("cpu")).options._timeout
