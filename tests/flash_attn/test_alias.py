"""`import flash_attn` finds our package, hides no other, and misleads nobody who looks for one."""

import importlib
import sys
from importlib import metadata
from importlib.util import find_spec

import pytest

import sdpa
from sdpa.flash_attn import install_alias


@pytest.fixture(autouse=True)
def import_system(monkeypatch):
    if find_spec("flash_attn") is not None:
        pytest.skip("flash-attn is installed")
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "flash_attn"]:
        del sys.modules[name]


@pytest.mark.parametrize(
    "part", ["", ".bert_padding", ".flash_attn_interface", ".layers", ".layers.rotary"]
)
def test_each_part_is_our_own_module(part):
    finders = len(sys.meta_path)
    assert install_alias() and install_alias()
    assert find_spec(f"flash_attn{part}").origin == sys.modules[f"sdpa.flash_attn{part}"].__file__
    module = importlib.import_module(f"flash_attn{part}")
    assert module is sys.modules[f"sdpa.flash_attn{part}"]
    assert module.__spec__.name == module.__name__ == f"sdpa.flash_attn{part}"
    assert install_alias() and len(sys.meta_path) == finders + 1


def test_the_usual_imports():
    install_alias()
    import flash_attn.layers.rotary
    from flash_attn import __version__, flash_attn_interface

    assert __version__.startswith("2.8.")
    assert flash_attn.layers.rotary.RotaryEmbedding
    for name in set(sdpa.flash_attn.__all__) - {"install_alias"}:
        assert getattr(flash_attn_interface, name) is getattr(flash_attn, name)


@pytest.mark.parametrize(
    "statement",
    [
        "import flash_attn.cute",
        "from flash_attn.ops.triton.layer_norm import rms_norm_fn",
        "from flash_attn.layers.patch_embed import PatchEmbed",
        "from flash_attn import modules",
        "from flash_attn.flash_attn_interface import flash_attn_cuda",
        "import importlib; importlib.import_module('flash_attn.losses')",
    ],
)
def test_a_missing_part_says_whose_package_lacks_it(statement):
    install_alias()
    with pytest.raises(
        ImportError, match=r"(alias of|cannot import name .* from) '?sdpa.flash_attn"
    ):
        exec(statement, {})


def test_looking_for_a_missing_part_raises_nothing():
    install_alias()
    assert find_spec("flash_attn.cute") is None
    assert find_spec("flash_attn_interface") is None  # That is FlashAttention-3.
    assert not hasattr(importlib.import_module("flash_attn"), "flash_attn_cuda")


def test_the_metadata_names_the_true_provider(monkeypatch):
    install_alias()
    monkeypatch.setattr(sys, "path", [])  # Listing every installed file is slow.
    assert metadata.packages_distributions()["flash_attn"] == ["sdpa"]
    assert [each.version for each in metadata.distributions()] == [sdpa.__version__]
    for name in ("flash_attn", "flash-attn"):
        with pytest.raises(metadata.PackageNotFoundError):
            metadata.version(name)


@pytest.mark.slow
def test_transformers_finds_no_flash_attn_even_on_a_gpu(monkeypatch):
    utils = pytest.importorskip("transformers.utils.import_utils")
    install_alias()
    monkeypatch.setattr(utils, "is_torch_cuda_available", lambda: True)
    monkeypatch.setattr(utils, "_package_distribution_mapping", metadata.packages_distributions)
    for version in (2, 3, 4):
        assert not getattr(utils, f"is_flash_attn_{version}_available").__wrapped__()
    assert not utils.is_flash_attn_greater_or_equal.__wrapped__("2.1.0")


# flash-attn 4 alone leaves a namespace package.
@pytest.mark.parametrize("file", ["__init__.py", "cute/__init__.py"])
@pytest.mark.parametrize("arrives", ["imported", "before", "after"])
def test_a_real_installation_is_never_hidden(file, arrives, tmp_path, monkeypatch):
    (tmp_path / "flash_attn" / file).parent.mkdir(parents=True)
    (tmp_path / "flash_attn" / file).touch()
    if arrives == "after":
        assert install_alias()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    if arrives == "imported":
        importlib.import_module("flash_attn")
    assert not install_alias()
    assert list(importlib.import_module("flash_attn").__path__) == [str(tmp_path / "flash_attn")]
    assert "flash_attn" not in metadata.packages_distributions()
    with pytest.raises(ImportError, match=r"^No module named 'flash_attn.bert_padding'$"):
        importlib.import_module("flash_attn.bert_padding")
