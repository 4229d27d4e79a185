"""The linker cannot hand one instruction set's code to another, whatever the order of objects."""

import platform

from gen.files import Source, write_sources
from gen.ninja import Build
from gen.render_cpu import cpu_sources
from tests.support.cpu_driver.builds import FLAGS, on_x86, output_of

# Each object has its own body for one inline function, as if built for its own instruction set.
SHARING = """
__attribute__((noinline)) inline int shared() { return NUMBER; }
namespace sdpa { int kernel_NUMBER() { return shared(); } }
"""
MAIN = """
#include <cstdio>
namespace sdpa { int kernel_1(); int kernel_2(); }
int main() { std::printf("%d %d", sdpa::kernel_1(), sdpa::kernel_2()); }
"""


@on_x86
def test_an_isolated_object_neither_lends_nor_borrows_code(tmp_path):
    texts = {
        Source(tmp_path / "main.cpp"): MAIN,
        Source(tmp_path / "narrow.cpp"): SHARING.replace("NUMBER", "1"),
        Source(tmp_path / "wide.cpp", only_exports=("kernel_2",)): SHARING.replace("NUMBER", "2"),
    }
    write_sources(tmp_path, texts)
    build = Build(tmp_path / "build")
    objects = build.compile(texts, FLAGS)
    programs = build.link("forwards", objects), build.link("backwards", objects[::-1])
    build.run()
    assert [output_of(program) for program in programs] == ["1 2", "1 2"]


@on_x86
def test_every_object_with_wider_instructions_is_isolated(tmp_path):
    wider = [source for source in cpu_sources(tmp_path, platform.machine()) if source.flags]
    assert wider
    assert all(source.only_exports for source in wider)
