"""Whether a call is routed: in eager code, in compiled code, and in a recomputed forward."""

import threading
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

from torch.backends import cuda
from torch.nn.attention import SDPBackend

from sdpa._compat.autograd import (
    checkpoint_hook,
    is_inside_function,
    is_recomputing,
    next_node_number,
    running_node_number,
)
from sdpa._compat.operators import kernel_priorities
from sdpa._dispatch.forcing import forced_name

# As a reason for leaving a call to PyTorch, this one is not worth telling.
NOT_ACTIVE = "sdpa is not activated"

_FLASH, _MATH = SDPBackend.FLASH_ATTENTION.value, SDPBackend.MATH.value
_REGIONS_KEPT = 1 << 14


@dataclass(slots=True)
class _Region:
    """Checkpointed code, and how its calls went."""

    identity: Any
    first_node: int
    reason: str | None
    is_mixed: bool = False  # It switches by itself, and will again when it is recomputed.


class _Routing:
    def __init__(self) -> None:
        self.is_active = False
        self._thread = threading.local()  # Autograd numbers each thread's nodes apart.
        self._latest_regions: deque[_Region] = deque()

    @property
    def key(self) -> str:
        """For compiled code. Dynamo records only that PyTorch's function was called."""
        return f"sdpa:{forced_name()}" if self.is_active else ""

    def why_not(self) -> str | None:
        """Why PyTorch keeps the call that is being made.

        A recomputation must go the way that its forward went, whatever has been switched since.
        """
        node = running_node_number()
        region = None if node is None else self._region_of(node)
        reason = self._why_not_now() if region is None or region.is_mixed else region.reason
        if (hook := checkpoint_hook()) is not None and not is_recomputing(hook):
            self._remember(weakref.ref(hook), reason)
        elif is_inside_function():
            self._remember(next_node_number(), reason)
        return reason

    def _why_not_now(self) -> str | None:
        """Under `sdpa_kernel`, we count as PyTorch's flash backend."""
        if not self.is_active:
            return NOT_ACTIVE
        if not cuda.flash_sdp_enabled():
            return "sdpa_kernel leaves out FLASH_ATTENTION"
        order = kernel_priorities()
        if order and order.index(_MATH) < order.index(_FLASH) and cuda.math_sdp_enabled():
            return "sdpa_kernel puts MATH first"
        return None

    def _remember(self, identity: Any, reason: str | None) -> None:
        regions = vars(self._thread).setdefault("regions", deque(maxlen=_REGIONS_KEPT))
        self._latest_regions = regions
        if regions and regions[-1].identity == identity:
            regions[-1].is_mixed |= regions[-1].reason != reason
        else:  # A reentrant checkpoint has made its node already.
            regions.append(_Region(identity, next_node_number() - 1, reason))

    def _region_of(self, node: int) -> _Region | None:
        """A thread that has checkpointed nothing is running another thread's backward."""
        regions = vars(self._thread).get("regions") or self._latest_regions.copy()
        return next((each for each in reversed(regions) if each.first_node <= node), None)


routing = _Routing()
