"""Comparisons of sizes that a tracer may not know, such as a length read from a tensor."""

import torch


def surely(condition: bool) -> bool:
    """`condition`, or False if it depends on data. The operator then checks it when it runs."""
    if torch.compiler.is_dynamo_compiling() or isinstance(condition, torch.SymBool):
        from torch.fx.experimental.symbolic_shapes import guard_or_false  # Slow to import.

        return guard_or_false(condition)
    return condition


def always(condition: bool) -> bool:
    """Whether `condition` holds at every size that the trace allows. It never adds a guard."""
    if torch.compiler.is_dynamo_compiling() or isinstance(condition, torch.SymBool):
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        return statically_known_true(condition)
    return condition
