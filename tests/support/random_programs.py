"""Small random programs that call PyTorch's attention, in the ways that real ones do."""

import random
from contextlib import ExitStack

import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from tests.support.compare import BF16, F16, F32, F64

ROLES = ("query", "key", "value", "attn_mask")
# It drops nothing, so results still compare, but PyTorch fuses no call that has dropout.
NO_LOSS = 1e-12

CONTEXTS = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", BF16),
    "math only": lambda: sdpa_kernel(SDPBackend.MATH),
    "offloading": lambda: saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x),
    "default device": lambda: torch.device("cpu"),
}
ORIGINS = (
    "fresh",
    "fresh",
    "fresh",
    "inference",
    "numpy",
    "exported",
    "shared",
    "slice",
    "expanded",
)
CALLS = ("direct",) * 6 + ("checkpoint", "reentrant", "func.grad", "dual", "vmap")
ENDINGS = ("backward",) * 4 + ("twice", "create_graph", "detach_", "add a weight")


class Program:
    """All that it does follows from its seed."""

    def __init__(self, seed):
        self.seed = seed
        draw = self._draw = random.Random(seed)
        self.dtype = draw.choice([F32, F32, F32, F64, BF16, F16])
        self.options = {
            "dropout_p": draw.choice([0.0, 0.0, NO_LOSS]),
            "is_causal": draw.random() < 0.2,
            "scale": draw.choice([None, None, 0.3]),
            "enable_gqa": draw.random() < 0.25,
        }
        self.shapes = self._draw_shapes()
        # PyTorch's fused kernel misreads a float32 mask beside float64.
        self.mask_dtype = draw.choice(
            [torch.bool, torch.bool, self.dtype, torch.promote_types(self.dtype, F32)]
        )
        self.origins = {role: draw.choice(ORIGINS) for role in self.shapes}
        self.transposed = [role for role in self.shapes if draw.random() < 0.1]
        self.learned = [role for role in self.shapes if draw.random() < 0.6]
        self.changed = [role for role in (*self.shapes, "out") if draw.random() < 0.2]
        self.contexts = [name for name in CONTEXTS if draw.random() < 0.08]
        self.call, self.ending = draw.choice(CALLS), draw.choice(ENDINGS)

    def __repr__(self):
        return str({name: value for name, value in vars(self).items() if name[0] != "_"})

    @property
    def precision(self):
        return BF16 if "autocast" in self.contexts and self.dtype != F64 else self.dtype

    def _draw_shapes(self):
        draw = self._draw
        lead = draw.choice([(), (4,), (2, 4), (2, 4), (2, 4), (2, 4), (3, 2, 4)])
        rows, keys = (draw.choice([1, 5, 5, 20, 20, 20, 0]) for _ in range(2))

        def broadcast(shape, chance):
            return [1 if draw.random() < chance else size for size in shape]

        key_lead = broadcast(lead, 0.1)
        if lead and self.options["enable_gqa"]:
            key_lead[-1] = draw.choice([1, 2, 4])
        shapes = {
            "query": (*broadcast(lead, 0.05), rows, 8),
            "key": (*key_lead, keys, 8),
            "value": (*key_lead, keys, draw.choice([8, 8, 8, 3])),
        }
        if not self.options["is_causal"] and draw.random() < 0.6:
            scores = broadcast((*lead, rows, keys), 0.3)
            shapes["attn_mask"] = tuple(scores[draw.randrange(len(scores)) :])
        return shapes

    def run(self, around_forward):
        """Every tensor that the program can see at its end. Only forward is in `around_forward`."""
        torch.manual_seed(self.seed)
        self._leaves, self._arrays = [], []
        tensors = {role: self._make(role) for role in self.shapes}
        with ExitStack() as stack:
            for context in (around_forward, *map(CONTEXTS.get, self.contexts)):
                stack.enter_context(context())
            out = self._attend(tensors)
            for role in self.changed:
                self._change(out if role == "out" else tensors[role])
        gradients = self._finish(out)
        return [out, *tensors.values(), *map(torch.tensor, self._arrays), *gradients]

    def _make(self, role):
        origin, shape = self.origins[role], self.shapes[role]
        dtype = self.mask_dtype if role == "attn_mask" else self.dtype
        # Equal keys would leave gradients of zero, which only rounding tells apart.
        stored = (
            (1, *shape[1:]) if origin == "expanded" and (role != "key" or len(shape) > 2) else shape
        )
        stored = (6, *stored) if origin == "slice" else stored
        with torch.inference_mode(origin == "inference"):
            data = (
                torch.rand(stored) < 0.8 if dtype == torch.bool else torch.randn(stored).to(dtype)
            )
        if role in self.transposed and data.dim() > 1 and origin != "inference":
            data = data.mT.contiguous().mT
        if origin == "numpy" and dtype != BF16:
            self._arrays.append(data.numpy().copy())
            data = torch.from_numpy(self._arrays[-1])
        elif origin == "exported" and dtype != BF16:
            self._arrays.append(data.numpy())
        elif origin == "shared":
            data.share_memory_()
        elif role in self.learned and dtype != torch.bool and origin != "inference":
            if origin == "expanded" and len(shape) == 1:
                # The gradients of a bias that all keys share sum to zero, so compare each of them.
                self._leaves.append(data.expand(shape).requires_grad_())
                return self._leaves[-1].view(shape)
            self._leaves.append(data.requires_grad_())
            data = data * 1
        return (
            data[2] if origin == "slice" else data.expand(shape) if origin == "expanded" else data
        )

    def _attend(self, tensors):
        def attend(*inputs):
            return F.scaled_dot_product_attention(*inputs, **self.options)

        query, *others = inputs = list(tensors.values())
        if self.call in ("checkpoint", "reentrant"):
            return checkpoint(attend, *inputs, use_reentrant=self.call == "reentrant")
        if self.call == "func.grad":
            return torch.func.grad(lambda query: attend(query, *others).sin().sum())(query).clone()
        if self.call == "vmap":
            return torch.func.vmap(lambda q: attend(q, *others), randomness="same")(query[None])[0]
        if self.call == "dual":
            with forward_ad.dual_level():
                out = attend(forward_ad.make_dual(query.clone(), query.detach().cos()), *others)
                return torch.add(*forward_ad.unpack_dual(out))
        return attend(*inputs)

    @staticmethod
    def _change(tensor):
        with torch.inference_mode() if tensor.is_inference() else ExitStack():
            tensor.logical_not_() if tensor.dtype == torch.bool else tensor.mul_(-0.5)

    def _finish(self, out):
        if self.ending == "detach_":
            out.detach_()
        elif self.ending == "add a weight":
            self._leaves.append(torch.ones(out.shape, dtype=out.dtype, requires_grad=True))
            out += self._leaves[-1]
        if not out.requires_grad:
            return []
        loss = out.double().sin().sum()
        if self.ending == "twice":
            loss.backward(retain_graph=True)
        elif self.ending == "create_graph":
            grads = torch.autograd.grad(
                loss, self._leaves, create_graph=True, materialize_grads=True
            )
            loss = loss + sum(grad.double().sin().sum() for grad in grads)
        loss.backward()
        return [torch.zeros_like(x) if x.grad is None else x.grad for x in self._leaves]
