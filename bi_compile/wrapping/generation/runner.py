"""Runs one model's steps over its pages. On a GPU, steps of a size that comes again are replays of a CUDA graph."""

import contextlib
import dataclasses
import time
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from bi_compile.eager import state
from bi_compile.wrapping.capture import Graph, captured
from bi_compile.wrapping.compiler import Compiler
from bi_compile.wrapping.generation import inputs
from bi_compile.wrapping.generation.inputs import Sizes
from bi_compile.wrapping.generation.pages import Pool
from bi_compile.wrapping.generation.scheduler import Chunk
from bi_compile.wrapping.generation.trial import Findings
from bi_compile.wrapping.hugging_face.paged import DecodeMask, LayerPages, PagedMask

MOST_CAPTURED = 1024  # tokens. A longer step keeps the GPU busy for as long as the host needs to launch it
MOST_KEPT = 64  # tokens. The memory of a larger graph is given back at the end of a call
MOST_KEYS_KEPT = 8192  # the same, for the keys that written-out attention gathers
ASKS_AFTER = 2.0  # seconds of replaying eager work, before a step asks again whether compiling pays


@dataclasses.dataclass
class _Record:
    graph: Graph
    buffer: Tensor
    logits: Tensor


class Runner:
    """For one thread at a time. The graphs outlast a call, and serve the next if all lies where it lay before."""

    def __init__(self, model: Any, compiler: Compiler, findings: Findings) -> None:
        self.model, self.compiler, self.findings, self.device = model, compiler, findings, model.device
        self.layers: list[LayerPages | None] = []
        self.places: Hashable = None
        self.records: dict[Sizes, _Record] = {}
        self.seen: set[Sizes] = set()
        self.is_eager, self.unasked = False, 0.0

    @contextlib.contextmanager
    def holding(self, pools: list[Pool], page: int, width: int, weights: Hashable) -> Iterator[None]:
        """`width` is the most pages of one request. `weights` tells where the model's tensors lie."""
        try:
            self.layers = self.findings.allocate(pools, page, self.device)
            self.pools, self.page, self.width, self.clock = len(pools), page, width, time.perf_counter()
            self.may_capture = self.findings.can_be_captured and self.compiler.allows_replays()
            addresses = [x.data_ptr() for each in self.layers if each for x in (each.keys, each.values)]
            stream = torch.cuda.current_stream(self.device) if self.may_capture else None
            if (places := (weights, stream, *pools, page, *addresses)) != self.places:
                self.places, self.records = places, {}
            yield
        except BaseException:
            self.records = {}
            raise
        finally:
            self.layers.clear()
            if any(each.tokens > MOST_KEPT or each.tiles * each.keys > MOST_KEYS_KEPT for each in self.records):
                self.records = {}

    def logits(self, chunks: list[Chunk], drawn: Tensor | None) -> Tensor:
        """Those that `chunks` want, then padding. The next step may overwrite them. `drawn` is from the last step."""
        sizes = Sizes.of(chunks, self.width, self.pools, self.findings.has_tiles)
        is_decode = sizes.tokens == len(chunks)
        if may_capture := self.may_capture and sizes.tokens <= MOST_CAPTURED and (is_decode or not sizes.tiles):
            sizes = sizes.padded()
        record = self.records.get(sizes) if may_capture else None
        with state.suspended():
            numbers = inputs.staged(inputs.packed(chunks, sizes, self.page), self.device)
            buffer = record.buffer if record else _lasting(numbers, self.device)
            buffer.copy_(numbers, non_blocking=True)
            if drawn is not None:
                buffer[: sizes.tokens] = inputs.filled(buffer[: sizes.tokens], drawn)
        if record and not self._is_time_to_ask():
            record.graph.replay()
            return record.logits
        kind = DecodeMask if is_decode and self.device.type == "cpu" else PagedMask
        given = inputs.arguments(buffer, sizes, self.page, self.layers, kind)
        logits = self._run(given)
        if may_capture and sizes not in self.records:
            if is_decode or sizes in self.seen:  # the run before has built whatever it needs
                self._capture(sizes, buffer, given)
            self.seen.add(sizes)
        return logits

    def _run(self, given: dict[str, Any]) -> Tensor:
        budget = self.compiler.graphs.budget
        before, logits = budget.seconds, self.model(**given).logits[0]
        if self.is_eager != (budget.seconds > before):  # so the blocks have been compiled, or no longer are
            self.is_eager, self.records = not self.is_eager, {}
        self.unasked, self.clock = 0.0, time.perf_counter()
        return logits

    def _capture(self, sizes: Sizes, buffer: Tensor, given: dict[str, Any]) -> None:
        other = next(iter(self.records.values()), None)
        pool = other.graph.pool if other else torch.cuda.graph_pool_handle()
        graph, logits = captured(lambda: self.model(**given).logits[0], self.device, pool)
        self.records[sizes] = _Record(graph, buffer, logits)

    def _is_time_to_ask(self) -> bool:
        """Replays of eager work count towards compiling."""
        if self.is_eager:
            before, self.clock = self.clock, time.perf_counter()
            self.compiler.graphs.budget.seconds += self.clock - before
            self.unasked += self.clock - before
        return self.unasked > ASKS_AFTER


def _lasting(like: Tensor, device: torch.device) -> Tensor:
    """A later call may write to it, in inference mode or not."""
    with torch.inference_mode(False):
        return torch.empty(like.shape, dtype=like.dtype, device=device)
