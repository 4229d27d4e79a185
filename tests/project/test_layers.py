"""Folders are layers, and imports point one way."""

from graphlib import TopologicalSorter

import pytest

from tests.support.sources import MODULES, ROOT, imported_names

# From the top. The parts on one line do not import each other.
LAYERS = [
    "sdpa sdpa.__main__",
    "sdpa.flash_attn sdpa.flex_attention sdpa.integrations sdpa.distributed",
    "sdpa.distributed._flops",
    "sdpa.distributed._dtensor sdpa.distributed._tensor_parallel",
    "sdpa.distributed._sequence",
    "sdpa.distributed._communication",
    "sdpa._cli",
    "sdpa._routing",
    "sdpa._graphs",
    "sdpa._api",
    "sdpa._dispatch",
    "sdpa._backends",
    "sdpa._kernels",
    "sdpa._ops",
    "sdpa._core",
    "sdpa._compat sdpa._C",
]
DEPTHS = {part: depth for depth, line in enumerate(LAYERS) for part in line.split()}


def innermost(name, among):
    return max((each for each in among if f"{name}.".startswith(f"{each}.")), key=len)


def imported_modules(module):
    names = [name for name in imported_names(MODULES[module]) if name.split(".")[0] == "sdpa"]
    return {innermost(name, [*MODULES, "sdpa._C"]) for name in names} - {module}


def test_every_folder_is_a_layer_and_few_modules_are_loose():
    assert {".".join(module.split(".")[:2]) for module in MODULES} <= DEPTHS.keys()
    assert len(list((ROOT / "sdpa").glob("*.py"))) <= 8


@pytest.mark.parametrize("layer", DEPTHS)
def test_imports_point_down(layer):
    for module in (each for each in MODULES if innermost(each, DEPTHS) == layer):
        for imported in imported_modules(module):
            target = innermost(imported, DEPTHS)
            assert target == layer or DEPTHS[target] > DEPTHS[layer], f"{module} -> {imported}"


def test_no_import_goes_in_a_circle():
    order = list(
        TopologicalSorter({each: imported_modules(each) for each in MODULES}).static_order()
    )
    assert order.index("sdpa._core.options") < order.index("sdpa._api.dense")


def test_one_module_normalises_a_problem():
    callers = [each for each in MODULES if "sdpa._core.normalise" in imported_modules(each)]
    assert callers == ["sdpa._dispatch.plan"]


def test_helpers_live_in_one_folder():
    files = [path for path in (ROOT / "tests").rglob("*.*") if "__pycache__" not in path.parts]
    for path in files:
        is_test = path.name.startswith("test_") or path.name == "conftest.py"
        assert is_test != path.is_relative_to(ROOT / "tests" / "support"), path
