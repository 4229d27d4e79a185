"""What a package that AOTInductor built while activated needs in order to load."""

import subprocess
import sys

import pytest
import torch

import sdpa
from tests.support import oracle
from tests.support.inputs import qkv

LOAD = """
import sys, torch, torch._inductor.codecache
{first}
tensors, want = torch.load(sys.argv[1] + "/case.pt")
package = torch._inductor.aoti_load_package(sys.argv[1] + "/block.pt2")
torch.testing.assert_close(package(*tensors), want)
"""


class Block(torch.nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend

    def forward(self, query, key, value):
        return self.attend(query, key, value, is_causal=True)


@pytest.mark.slow
@pytest.mark.parametrize("owner", [torch.nn.functional, sdpa], ids=["pytorchs", "ours"])
def test_only_our_own_functions_need_our_operators(owner, tmp_path, request):
    tensors = qkv(40, 40)
    with sdpa.activate():
        program = torch.export.export(Block(owner.scaled_dot_product_attention), tensors)
        torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "block.pt2"))
    want = oracle.scaled_dot_product_attention(*tensors, is_causal=True).float()
    torch.save((tensors, want), tmp_path / "case.pt")

    def errors(first):
        command = [sys.executable, "-c", LOAD.format(first=first), tmp_path]
        done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
        return done.stderr if done.returncode else ""

    assert errors("import sdpa") == ""
    assert "sdpa::attention_forward" in errors("") if owner is sdpa else errors("") == ""
