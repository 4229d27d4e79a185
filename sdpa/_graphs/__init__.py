"""CUDA graphs with cached outputs. docs/graphs.md describes the behaviour."""

from sdpa._graphs.function import graphed

__all__ = ["graphed"]
