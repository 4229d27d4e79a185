"""Whether a call is routed: in eager code, in compiled code, and in a recomputed forward."""

from torch.backends import cuda
from torch.nn.attention import SDPBackend

from sdpa._compat.operators import kernel_priorities
from sdpa._dispatch.forcing import forced_name
from sdpa._routing.replay import Replay

# As a reason for leaving a call to PyTorch, this one is not worth telling.
NOT_ACTIVE = "sdpa is not activated"

_FLASH, _MATH = SDPBackend.FLASH_ATTENTION.value, SDPBackend.MATH.value


class _Routing:
    def __init__(self) -> None:
        self.is_active = False
        self._replay = Replay[str | None]()

    @property
    def key(self) -> str:
        """For compiled code. Dynamo records only that PyTorch's function was called."""
        return f"sdpa:{forced_name()}" if self.is_active else ""

    def why_not(self) -> str | None:
        """Why PyTorch keeps the call that is being made."""
        return self._replay.as_in_forward(self._why_not_now())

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


routing = _Routing()
