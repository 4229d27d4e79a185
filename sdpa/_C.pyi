"""Importing this module defines the `torch.ops.sdpa` operators."""

def cpu_isas() -> list[str]:
    """The instruction sets that this CPU runs, best first."""

def cpu_isa() -> str:
    """The instruction set in use."""

def select_cpu_isa(name: str) -> None:
    """Uses `name` from now on. Raises RuntimeError unless it is one of `cpu_isas()`."""
