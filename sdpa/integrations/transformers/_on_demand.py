"""A tensor that is kept in a smaller form, and is a plain one to code that does not know it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from sdpa._compat.subclasses import no_torch_function, tree_map_only


def _of_plain(method: str) -> Callable[..., Any]:
    def call(self: "OnDemand", *args: Any, **kwargs: Any) -> Any:
        return getattr(self.plain(), method)(*args, **kwargs)

    return call


class OnDemand(Tensor):
    """Has no memory of its own. Every operator gets `plain()` in its place."""

    __torch_function__ = no_torch_function

    def plain(self) -> Tensor:
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls.plain, (args, kwargs or {}))
        return op(*args, **kwargs)

    # These go to the memory without calling an operator.
    numpy = _of_plain("numpy")
    tolist = _of_plain("tolist")
    __dlpack__ = _of_plain("__dlpack__")
