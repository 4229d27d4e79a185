"""Everything that the tables of variants and of options call for."""

from pathlib import Path

from gen.files import Source, write_sources
from gen.render_arguments import argument_headers
from gen.render_cpu import cpu_sources
from gen.render_cuda import cuda_sources
from gen.variants.cuda import Selection


def generate(folder: Path, machine: str, cuda: Selection | None = None) -> list[Source]:
    """Brings the folder up to date, and returns its sources in the order to link them."""
    texts = cpu_sources(folder, machine)
    if cuda is not None:
        texts |= cuda_sources(folder, cuda)
    write_sources(folder, texts | argument_headers(folder))
    return list(texts)
