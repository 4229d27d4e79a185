"""Lets a GPU backend take CPU tensors, as if they lay on a GPU of the test's choosing."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch

from sdpa._backends.gpu.devices import Gpus
from sdpa._core.gpu_facts import GpuFacts

KIB = 1024
T4 = GpuFacts("T4", "sm_75", 75, 64 * KIB, 40)
A100 = GpuFacts("A100", "sm_80", 80, 163 * KIB, 108)
A10 = GpuFacts("A10", "sm_86", 86, 99 * KIB, 72)
H100 = GpuFacts("H100", "sm_90", 90, 227 * KIB, 132)
B200 = GpuFacts("B200", "sm_100", 100, 227 * KIB, 148)
RTX5090 = GpuFacts("RTX 5090", "sm_120", 120, 99 * KIB, 170)
MI300X = GpuFacts("MI300X", "gfx942", 0, 64 * KIB, 304)


@dataclass
class ImaginedGpus(Gpus):
    gpu: GpuFacts
    capturing: bool = False
    cudnn: bool = False
    device_type = "cpu"

    def facts(self, device):
        return self.gpu

    def is_capturing(self):
        return self.capturing

    def picks_cudnn(self, gpu, problem, is_causal):
        return self.cudnn


@contextmanager
def imagined_gpu(backend, gpu=A100, *, trusted=True, **state):
    """Unless `trusted`, the backend's self-check is still to come."""
    faults = {torch.device("cpu"): None} if trusted else {}
    with mock.patch.multiple(backend, gpus=ImaginedGpus(gpu, **state), faults=faults):
        yield backend.gpus
