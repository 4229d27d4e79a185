import subprocess

from tests.support.emulator.build import layouts_program, needs_emulator


@needs_emulator
def test_emulated_fragments_are_laid_out_as_cute_says():
    wrong = [int(count) for count in subprocess.check_output([layouts_program()]).split()]
    assert wrong[:4] == [0, 0, 0, 0]
    assert min(wrong[4:]) > 100  # The mismatched pairs.
