"""The library's modules, parsed."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[2]


def _parse_all():
    paths = {path.relative_to(ROOT): path for path in (ROOT / "sdpa").rglob("*.py")}
    paths |= {Path("sdpa/_kernels", path.name): path for path in (ROOT / "kernels").glob("*.py")}
    return {
        ".".join(name.with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
        for name, path in paths.items()
    }


MODULES = _parse_all()


def imported_names(tree):
    """The dotted name of all that a module imports, inside functions too, or through a string."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (each.value for each in node.args if isinstance(each, ast.Constant))
