"""An unsupported compiler is named before anything is compiled."""

import pytest

from gen.compilers import check_compiler
from gen.ninja import Build


def compiler_that_prints(folder, *macros):
    path = folder / "cxx"
    path.write_text("#!/bin/sh\n" + "".join(f"echo '#define {macro}'\n" for macro in macros))
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(
    ("macros", "cause"),
    [
        (["__GNUC__ 9"], "is gcc 9"),
        (["__GNUC__ 12", "__clang_major__ 10"], "is clang 10"),
        (["_MSC_VER 1940"], "is neither"),
        ([], "is neither"),
    ],
)
def test_an_unsupported_compiler_is_refused(tmp_path, macros, cause):
    with pytest.raises(
        RuntimeError, match=f"GCC 11 or later, or Clang 14 or later, but .* {cause}"
    ):
        Build(tmp_path / "build", compiler_that_prints(tmp_path, *macros)).run()
    assert not (tmp_path / "build").exists()


def test_clang_is_judged_by_its_own_version(tmp_path):
    assert (
        check_compiler(compiler_that_prints(tmp_path, "__GNUC__ 4", "__clang_major__ 14")) is None
    )


def test_a_missing_compiler_is_named():
    with pytest.raises(RuntimeError, match="did not find 'no-such-cxx -O2'"):
        check_compiler("no-such-cxx -O2")
