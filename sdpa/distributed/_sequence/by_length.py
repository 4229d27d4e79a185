"""What the forms share in which each rank keeps its rows, and the keys and values come to it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from sdpa._core.layout import empty_in_order_of
from sdpa._core.problem import Problem, accumulation_dtype
from sdpa._core.softmax import LENGTH_DIM, Softmax, Upstream
from sdpa.distributed._communication.shards import Span
from sdpa.distributed._sequence.forms import Call
from sdpa.distributed._sequence.keys import Keys, Reach, Spans, add_each


class OwnRows:
    """This rank's rows, which meet the sequence's keys a few spans at a time."""

    def __init__(self, call: Call) -> None:
        self.backend, self.problem, channel = call.backend, call.problem, call.channel
        self.reach = Reach.of(self.problem, channel.size)
        if self.problem.mask is not None or self.reach.rows % 2 or self.reach.keys % 2:
            raise RuntimeError(f"{channel.operation} takes only even lengths, and no mask")
        self.spans = self.reach.own_rows(channel.rank)

    def blocks(self, held: Keys, spans: Spans) -> Iterator[tuple[Span, Span, Problem]]:
        """Each pair of rows and keys that the window does not hide, and its part of the problem."""
        for rows in self.spans:
            for keys in spans:
                if self.reach.visible(rows, keys):
                    yield rows, keys, self._block(rows, keys, *held.at(keys))

    def _block(self, rows: Span, keys: Span, key: Tensor, value: Tensor) -> Problem:
        whole = self.problem
        return replace(
            whole,
            query=rows.of_shard(whole.query, LENGTH_DIM),
            key=key,
            value=value,
            bottom_right=False,
            diagonal=self.reach.diagonal + rows.start - keys.start,
            row_offset=whole.row_offset + rows.start,
            key_offset=whole.key_offset + keys.start,
            sinks=None,
            wide_results=True,
        )


class ForwardRows(OwnRows):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.result = Softmax.before_any_key(self.problem)

    def attend(self, held: Keys, spans: Spans) -> None:
        for rows, _, block in self.blocks(held, spans):
            self.result.rows(rows.local, rows.length).absorb(self.backend.forward(block))


class BackwardRows(OwnRows):
    def __init__(self, call: Call, upstream: Upstream) -> None:
        super().__init__(call)
        query, dtype = self.problem.query, accumulation_dtype(self.problem.query.dtype)
        self.upstream, self.grad_query = upstream, empty_in_order_of(query, query.shape, dtype)
        self.grad_query.zero_()

    def differentiate(self, held: Keys, spans: Spans, within: Spans) -> Keys:
        """Adds to `grad_query`, and returns the gradients of `spans` among zeros for `within`."""
        grads = held.new_empty(within, self.grad_query.dtype)
        for grad in grads.tensors:
            grad.zero_()
        for rows, keys, block in self.blocks(held, spans):
            totals = [rows.of_shard(self.grad_query, LENGTH_DIM), *grads.at(keys)]
            upstream = self.upstream.rows(rows.local, rows.length)
            add_each(totals, self.backend.backward(block, upstream))
        return grads

    def named_grads(self, of_keys: Sequence[Tensor]) -> dict[str, Tensor]:
        grads = dict(zip(("query", "key", "value"), (self.grad_query, *of_keys), strict=True))
        if self.problem.sinks is not None:
            grads["sinks"] = self.upstream.grad_of_sinks(self.problem.sinks)
        return grads
