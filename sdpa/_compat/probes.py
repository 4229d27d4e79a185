"""Looks up torch's private names, which any release may drop.

A path is `"module:attribute.attribute"`. Nothing else in the library spells a private name.
"""

from pkgutil import resolve_name
from typing import Any, NoReturn

import torch


def optional(path: str, otherwise: Any) -> Any:
    """What `path` names, or `otherwise` if this torch lacks it."""
    try:
        return resolve_name(path)
    except (ImportError, AttributeError):
        return otherwise


class Feature:
    """A part of the library that cannot work without some private names."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.why_not: str | None = None

    def needs(self, path: str, stand_in: Any = None) -> Any:
        """What `path` names. If it is missing, `stand_in` or else a function that says so."""
        found = optional(path, None)
        if found is not None:
            return found
        lacking = path.replace(":", ".")
        self.why_not = f"{self._name} needs {lacking}, which torch {torch.__version__} lacks"
        return self._refuse if stand_in is None else stand_in

    def require(self) -> None:
        if self.why_not is not None:
            self._refuse()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(self.why_not)
