"""How communication fails. All three are `torch.distributed.DistError`s, hence `RuntimeError`s."""

import re

import torch.distributed as dist

_TIMEOUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_BROKEN_LINK = re.compile(r"gloo/transport|pair closure|ncclRemoteError|ncclSystemError")


class _PeerError(dist.DistError):
    """`peer` is a global rank, or None if the backend does not say which one failed."""

    operation: str
    step: int
    peer: int | None


class PeerLostError(_PeerError, dist.DistNetworkError):
    """The connection to `peer` broke during `step` of `operation`."""


class PeerTimeoutError(_PeerError):
    """`peer` did not reach `step` of `operation` within the group's timeout."""


class RankMismatchError(dist.DistError):
    """The ranks made different calls. All of them raise this, and the group stays usable."""


def is_about_a_peer(error: RuntimeError) -> bool:
    """Not, say, about a dtype that the group does not take, or two ranks on one GPU."""
    if isinstance(error, dist.DistNetworkError) or _BROKEN_LINK.search(str(error)):
        return True
    return isinstance(error, dist.DistError) and _TIMEOUT.search(str(error)) is not None


def peer_error(cause: RuntimeError, operation: str, step: int, peer: int | None) -> dist.DistError:
    """What a backend's error means. gloo tells a timeout from a lost peer only in its words."""
    who = "a peer" if peer is None else f"rank {peer}"
    if _TIMEOUT.search(str(cause)):
        kind, what = PeerTimeoutError, f"timed out waiting for {who}"
    else:
        kind, what = PeerLostError, f"lost the connection to {who}"  # type: ignore[assignment]
    error = kind(f"{operation} on rank {dist.get_rank()}, step {step}: {what}")
    error.operation, error.step, error.peer, error.__cause__ = operation, step, peer, cause
    return error
