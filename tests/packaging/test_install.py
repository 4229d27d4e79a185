"""The wheel, the sdist and a git URL install and run outside the checkout.

Environments with other torch releases take gigabytes, so they are kept between runs, in
`$SDPA_TEST_CACHE` or else `~/.cache/sdpa`. The library itself goes into a temporary folder.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

import sdpa
from tests.support.cpu_driver.builds import need

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("SDPA_TEST_CACHE", Path.home() / ".cache" / "sdpa"))
OLDEST_TORCH, OLDEST_PYTHON = "2.10.0", "python3.10"
TORCH_RELEASES = (OLDEST_TORCH, "2.13.0", "2.14.1")


def run(*command, cwd=None, **environment):
    result = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, f"{command}\n{result.stdout[-4000:]}\n{result.stderr[-4000:]}"
    return result.stdout


def works(python):
    return (
        shutil.which(python) and subprocess.run([python, "-V"], capture_output=True).returncode == 0
    )


def python_with_torch(release):
    home = CACHE / f"torch-{release}"
    python, ready = home / "bin" / "python", home / "ready"
    if not ready.exists():
        oldest = release == OLDEST_TORCH and works(OLDEST_PYTHON)
        run(OLDEST_PYTHON if oldest else sys.executable, "-m", "venv", "--clear", home)
        run(python, "-m", "pip", "install", f"torch=={release}", "numpy")
        ready.touch()
    return python


def copy_of_script(name, folder):
    """Run where it lies, its neighbours would hide packages such as triton."""
    support = ROOT / "tests" / "support"
    shutil.copy(support / "oracle.py", folder)
    return shutil.copy(support / name, folder)


def install_and_check(python, requirement, folder, **environment):
    site = folder / "site"
    run(python, "-m", "pip", "install", "--no-deps", "--target", site, requirement, **environment)
    script = copy_of_script("installed_check.py", folder)
    found = run(python, script, cwd=folder, PYTHONPATH=str(site), **environment)
    assert Path(found.splitlines()[-1]) == site / "sdpa" / "__init__.py"
    return run(python, "-m", "sdpa", "info", cwd=folder, PYTHONPATH=str(site), **environment)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of one commit, without anything that git ignores."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    copy = tmp_path_factory.mktemp("repository")
    run("git", "init", copy)
    run("git", "--git-dir", copy / ".git", "--work-tree", ROOT, "add", "--all", cwd=ROOT)
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    run("git", *author, "commit", "--no-gpg-sign", "--message", "Snapshot", cwd=copy)
    run("git", "checkout", ".", cwd=copy)
    return copy


@pytest.fixture(scope="module")
def dist(repository, tmp_path_factory):
    """What `make wheel` leaves. It builds the wheel from the sdist."""
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba, which fetches an old glibc")
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, repository / "scripts" / "build_wheel.py", "--out", folder)
    return folder


@pytest.fixture
def sdist(dist):
    (archive,) = dist.glob("*.tar.gz")
    return archive


@pytest.fixture
def wheel(dist):
    (archive,) = dist.glob("*.whl")
    return archive


def test_sdist_holds_sources_and_nothing_built(sdist):
    with tarfile.open(sdist) as archive:
        paths = [Path(*Path(name).parts[1:]) for name in archive.getnames() if "/" in name]
    top_level = {path.parts[0] for path in paths}
    assert {"setup.py", "csrc", "gen", "sdpa", "tests"} <= top_level
    assert "build" not in top_level
    assert not [path for path in paths if path.suffix in (".so", ".o", ".pyc")]


def test_wheel_is_abi3_and_installs_one_import_name(wheel):
    assert wheel.name.startswith(f"sdpa-{sdpa.__version__}-cp310-abi3-manylinux_2_")
    assert int(wheel.name.split("manylinux_2_")[1].split("_")[0]) <= 28  # As torch's own.
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"sdpa"}
    assert {"sdpa/_C.abi3.so", "sdpa/py.typed"} <= set(names)


def test_wheel_installs_and_runs_without_a_compiler(wheel, tmp_path):
    (nothing := tmp_path / "empty").mkdir()
    assert sdpa.__version__ in install_and_check(sys.executable, wheel, tmp_path, PATH=str(nothing))


@pytest.mark.parametrize("release", TORCH_RELEASES)
def test_one_wheel_runs_on_every_torch(wheel, release, tmp_path):
    python = python_with_torch(release)
    assert release in install_and_check(python, wheel, tmp_path)
    script = copy_of_script("every_feature.py", tmp_path)
    run(python, script, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))


def test_git_url_installs_with_only_the_declared_build_requirements(repository, tmp_path):
    # pip builds in an environment of its own, against the newest torch that it finds.
    python = python_with_torch("2.13.0")
    install_and_check(python, f"git+{repository.as_uri()}", tmp_path)


def test_clang_builds_the_extension_and_passes_the_cpu_tests(repository, tmp_path):
    need("clang++", "clang")
    run("git", "clone", repository, tmp_path)
    run(sys.executable, "setup.py", "build_ext", "--inplace", cwd=tmp_path, CXX="clang++")
    assert b"clang version" in (tmp_path / "sdpa" / "_C.abi3.so").read_bytes()
    folders = "api", "conformance", "cpu", "derivatives", "flash_attn", "flex", "operators"
    tests = [f"tests/{folder}" for folder in folders]
    run(sys.executable, "-m", "pytest", *tests, "-k", "not triton and not cuda", cwd=tmp_path)


def test_the_workflow_passes_actionlint():
    if not shutil.which("actionlint"):
        pytest.skip("needs actionlint, which conda-forge has")
    assert run("actionlint", *ROOT.glob(".github/workflows/*.yml"), cwd=ROOT) == ""
