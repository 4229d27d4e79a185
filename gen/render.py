"""Everything that the table of variants calls for."""

from pathlib import Path

from gen.files import Source, write_sources
from gen.render_cpu import cpu_sources


def generate(folder: Path, machine: str) -> list[Source]:
    """Brings the folder up to date, and returns its sources in the order to link them."""
    texts = cpu_sources(folder, machine)
    write_sources(folder, texts)
    return list(texts)
