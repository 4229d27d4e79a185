"""What a backend is. Every method gets a normalised problem."""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from sdpa._compat.autograd import private_autograd
from sdpa._core.formula import reference_attention
from sdpa._core.options import OPTIONS
from sdpa._core.problem import Problem, Result
from sdpa._core.softmax import Softmax, Upstream, weight_of


class Backend(ABC):
    # How it declines an option that it does not list.
    refusal = "takes no"

    def __init__(self, name: str, options: tuple[str, ...]) -> None:
        """`options` names all that it computes, among `Problem`'s fields. It declines the rest."""
        self.name, self.options = name, options
        self._unlisted = [each for each in OPTIONS if each.name not in options]

    def why_not(self, problem: Problem, is_forced: bool = False) -> str | None:
        """Why this backend does not serve `problem`, or None if it does.

        Unless it `is_forced`, it may leave a call to a backend that does better.
        """
        reason = self.wrong_device(problem) or self.unlisted_option(problem)
        return reason or self.limit(problem, is_forced)

    def unlisted_option(self, problem: Problem) -> str | None:
        for option in self._unlisted:
            if option.is_given(getattr(problem, option.name)):
                return f"{self.refusal} {option.name}"
        if problem.return_lse and "return_lse" not in self.options:
            return f"{self.refusal} return_lse"
        if problem.score_mod is not None and "score_mod" not in self.options:
            return f"{self.refusal} score_mod"
        if problem.block_mask is not None and "block_mask" not in self.options:
            return f"{self.refusal} block_mask"
        return None

    def wrong_device(self, problem: Problem) -> str | None:
        return None

    @abstractmethod
    def limit(self, problem: Problem, is_forced: bool) -> str | None:
        """What keeps it from a problem whose device and options it takes."""

    @abstractmethod
    def run(self, problem: Problem) -> Result:
        """Differentiable. It draws dropout's seed, if it needs one, into `problem`."""

    def forward(self, problem: Problem) -> Softmax:
        """For callers that merge partial results, or call `backward` themselves."""
        out, lse = self.run(replace(problem, return_lse=True))
        assert lse is not None
        return Softmax(out, lse, weight_of(lse, lse))

    def backward(
        self, problem: Problem, upstream: Upstream, needs_mask_grad: bool = False
    ) -> list[Tensor]:
        """The problem's terms of the gradients of query, key, value and, if needed, the mask.

        `upstream` may be over more keys than the problem has. With no kernel for this, autograd
        follows the formula, and then the chain rule through `Softmax.absorb`.
        """
        dtype = upstream.row_max.dtype
        names = ["query", "key", "value", "mask"] if needs_mask_grad else ["query", "key", "value"]
        with private_autograd():
            leaves = {n: getattr(problem, n).detach().to(dtype).requires_grad_() for n in names}
            out, lse = reference_attention(replace(problem, **leaves))
            with torch.no_grad():
                share, grad_out = upstream.weight_of_lse(lse), upstream.grad_out.to(dtype)
                grad_lse = torch.linalg.vecdot(grad_out, out) + upstream.grad_of_denominator()
                shares = [share[..., None] * grad_out, share * grad_lse]
            return list(torch.autograd.grad([out, lse], list(leaves.values()), shares))
