"""Lets `import flash_attn` find this package where flash-attn is not installed."""

import sys
from collections.abc import Iterable
from importlib import metadata
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, spec_from_file_location
from inspect import currentframe
from pathlib import Path
from types import ModuleType
from typing import Any

from sdpa._core.version import VERSION

_ALIAS, _PACKAGE = "flash_attn", "sdpa.flash_attn"
_PARTS = ("bert_padding", "flash_attn_interface", "layers", "layers.rotary")
_FOLDER = Path(__file__).parent


def install_alias() -> bool:
    """Makes `import flash_attn` give `sdpa.flash_attn`, unless it would find something else.

    Returns whether the name now leads here.
    """
    if _ALIAS not in sys.modules and find_spec(_ALIAS) is None:
        sys.meta_path.append(_Finder())  # Last, so that it hides nothing that turns up later.
    return _leads_here()


def _leads_here() -> bool:
    if _ALIAS in sys.modules:
        return sys.modules[_ALIAS] is sys.modules[_PACKAGE]
    spec = find_spec(_ALIAS)
    return spec is not None and isinstance(spec.loader, _Loader)


class _Finder(metadata.DistributionFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name == _ALIAS:
            file, folders = _FOLDER / "__init__.py", [str(_FOLDER)]
            return spec_from_file_location(
                name, file, loader=_Loader(), submodule_search_locations=folders
            )
        if name.startswith(f"{_ALIAS}.") and _leads_here() and _is_asked_by_import():
            raise ModuleNotFoundError(
                f"No module named {name!r}: {_ALIAS} is an alias of {_PACKAGE}, which lacks that"
                f" part of flash-attn. It has {', '.join(_PARTS)}.",
                name=name,
            )
        return None

    def find_distributions(self, context: Any = None) -> Iterable[metadata.Distribution]:
        """It is listed, but answers to no name."""
        return [_Provider()] if getattr(context, "name", None) is None and _leads_here() else []


class _Loader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        """An import gives whatever `sys.modules` holds afterwards, so nothing is loaded twice."""
        for suffix in ("", *[f".{part}" for part in _PARTS]):
            sys.modules[_ALIAS + suffix] = sys.modules[_PACKAGE + suffix]


class _Provider(metadata.Distribution):
    """Says that `sdpa` provides the module. Some releases of transformers fail if nothing does.

    It does not pass for flash-attn, because libraries would then import that one's private parts.
    """

    def read_text(self, filename: str) -> str | None:
        fields = f"Metadata-Version: 2.1\nName: sdpa\nVersion: {VERSION}\n"
        return {"METADATA": fields, "top_level.txt": f"{_ALIAS}\n"}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return _FOLDER.parents[1] / path


def _is_asked_by_import() -> bool:
    """Otherwise someone is only looking, as with `find_spec`, and expects None and no error."""
    frame: Any = currentframe()
    search = frame.f_back.f_back  # The walk over `sys.meta_path`, which both kinds of caller use.
    callers = search, search.f_back
    return all(each and "importlib._bootstrap" in each.f_code.co_filename for each in callers)
