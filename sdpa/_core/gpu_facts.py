"""What dispatch and the Triton launchers know about a GPU."""

from typing import NamedTuple


class GpuFacts(NamedTuple):
    name: str
    architecture: str  # "sm_90", or on ROCm "gfx942"
    capability: int  # 90 for sm_90; 0 on ROCm
    shared_memory: int  # the most bytes that one block can ask for
    multiprocessors: int
