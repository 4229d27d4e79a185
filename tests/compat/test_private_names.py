"""torch's private names are all in `_compat`, and the library survives the loss of any."""

import ast
import json
import subprocess
import sys

import pytest

from sdpa._compat.probes import Feature, optional
from tests.support.sources import MODULES, imported_names

NAMED_TUPLES = {"_replace", "_asdict", "_fields"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def own_names(tree):
    """What a module defines, or sets on `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] if ast.unparse(node.value) == "self" else []


def foreign_private_names(tree):
    for name in imported_names(tree):
        if not name.startswith("sdpa") and any(map(is_private, name.split("."))):
            yield name
    own = {*own_names(tree), *NAMED_TUPLES}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in own:
            yield ast.unparse(node)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            name = node.args[1]
            if isinstance(name, ast.Constant) and is_private(name.value):
                yield name.value


def test_only_compat_spells_a_private_name():
    found = {
        (module, name)
        for module, tree in MODULES.items()
        for name in foreign_private_names(tree)
        if not module.startswith("sdpa._compat")
    }
    assert not found


def test_compat_imports_nothing_private_without_a_probe():
    for module in (each for each in MODULES if each.startswith("sdpa._compat")):
        names = list(foreign_private_names(MODULES[module]))
        assert not [name for name in names if name.startswith("torch")], module


def test_the_search_finds_private_names():
    tree = ast.parse("from torch._C import x\ntorch._y.z\nt._w()\ngetattr(t, '_v')\nself._own = 1")
    assert set(foreign_private_names(tree)) == {"torch._C.x", "torch._y", "t._w", "_v"}


def test_a_feature_says_what_it_lacks():
    feature = Feature("flying")
    assert feature.needs("torch:Tensor.add") is optional("torch:Tensor.add", None)
    feature.require()
    for path in ("torch:Tensor._wings", "torch._wings:flap"):
        with pytest.raises(
            RuntimeError, match=r"flying needs torch\..*_wings.*which torch 2.* lacks"
        ):
            feature.needs(path)()


@pytest.mark.parametrize("features", ["usual", pytest.param("all", marks=pytest.mark.slow)])
def test_each_name_may_be_missing(features, request):
    command = [sys.executable, "-m", "tests.support.without_a_name", features]
    done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    errors_without = json.loads(done.stdout)
    assert len(errors_without) > 40
    for path, errors in errors_without.items():
        assert "attention" not in errors, (path, errors)
        # A feature that does not step aside names what it lacks.
        assert all(path.replace(":", ".") in error for error in errors.values()), (path, errors)


HIDING_FROM_FUNCTIONS = """
import sys
from tests.support import without_a_name

without_a_name.FEATURES[sys.argv[1]] = "functions", "compiling_functions"
probed, errors = without_a_name.run_without(sys.argv[1])
assert sys.argv[1] in probed and not errors, errors
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [
        "torch._higher_order_ops.wrap:dynamo_bypassing_wrapper",
        "torch._dynamo.utils:_disable_side_effect_safety_checks_for_current_subtracer",
        "torch._functorch.autograd_function:autograd_function_apply",
        "torch:_C._functorch.is_legacy_batchedtensor",
    ],
)
def test_score_functions_train_without(path, request):
    command = [sys.executable, "-c", HIDING_FROM_FUNCTIONS, path]
    done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
