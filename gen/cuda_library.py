"""Plans the build of the CUDA library: the kernels, their launchers and their binding."""

import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from gen.cuda_options import Architectures
from gen.files import Source, fill, write_sources
from gen.ninja import Build
from gen.render_arguments import argument_headers
from gen.render_cuda import cuda_sources
from gen.torch_flags import torch_compile_flags, torch_link_flags
from gen.variants.cuda import Selection

# The part of csrc/bindings that checks a call for any device.
CALL_SOURCES = ("call.cpp", "sequences.cpp", "tensors.cpp")


@dataclass(frozen=True)
class Toolkit:
    nvcc: str
    cutlass: Path

    def folders(self, flag: str) -> list[Path]:
        """Where nvcc finds headers (`-I`) or libraries (`-L`). It may be a wrapper, so ask it."""
        command = [self.nvcc, "--dryrun", "-c", "nothing.cu"]
        plan = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        paths = re.findall(rf'"{flag}([^"]+)"', plan)
        if flag == "-I":
            paths += re.findall(r'"-isystem" "([^"]+)"', plan)
        else:  # The toolkit's Python wheels have lib/ where nvcc expects lib64/.
            paths += [path.removesuffix("64") for path in paths]
        return [Path(path).resolve() for path in dict.fromkeys(paths) if Path(path).is_dir()]


def plan_cuda_library(
    build: Build, csrc: Path, toolkit: Toolkit, selection: Selection, architectures: Architectures
) -> Path:
    """Adds the library to `build`, and returns where it will be."""
    folder = build.folder / "generated"
    texts = cuda_sources(folder, selection)
    texts[Source(folder / "cuda_contents.cpp")] = _contents(selection, architectures)
    write_sources(folder, texts | argument_headers(folder))

    sources = [*texts, *map(Source, sorted((csrc / "cuda").glob("*.cu")))]
    device_flags = [f"-I{csrc}", "-isystem", str(toolkit.cutlass), *architectures.flags()]
    objects = build.compile_cuda(
        [source for source in sources if source.path.suffix == ".cu"], toolkit.nvcc, device_flags
    )
    host = [source for source in sources if source.path.suffix == ".cpp"]
    host += [Source(csrc / "bindings" / name) for name in (*CALL_SOURCES, "cuda/register.cpp")]
    objects += build.compile(host, [f"-I{csrc}", f"-I{folder}", *torch_compile_flags()])

    # A private, static CUDA runtime: it need not match torch's, and loads without a driver.
    runtime = [f"-L{path}" for path in toolkit.folders("-L")]
    runtime += ["-lcudart_static", "-ldl", "-lrt", "-pthread", "-Wl,--exclude-libs,ALL"]
    return build.link("_C_cuda.so", objects, [*torch_link_flags(), *runtime, "-Wl,--no-undefined"])


def _contents(selection: Selection, architectures: Architectures) -> str:
    contents = {
        "dtypes": [dtype.name for dtype in selection.dtypes],
        "head_dims": selection.head_dims,
        "capabilities": architectures.capabilities,
        "ptx": architectures.ptx if architectures.keeps_ptx else None,
    }
    return fill("cuda_contents.cpp", contents=json.dumps(contents))
