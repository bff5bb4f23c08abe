"""Runs one model's steps over its pages. On a GPU, steps of a size that comes again are replays of a CUDA graph."""

import contextlib
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bi_compile.eager import state
from bi_compile.wrapping.capture import Graph, captured
from bi_compile.wrapping.compiler import Compiler
from bi_compile.wrapping.generation import inputs
from bi_compile.wrapping.generation.inputs import Sections, Sizes
from bi_compile.wrapping.generation.pages import Pool
from bi_compile.wrapping.generation.scheduler import Chunk
from bi_compile.wrapping.generation.trial import Findings
from bi_compile.wrapping.hugging_face.paged import DecodeMask, LayerPages, PagedMask

MOST_CAPTURED = 1024  # tokens. A longer step keeps the GPU busy for as long as the host needs to launch it
MOST_KEPT = 64  # tokens. The memory of a larger graph is given back at the end of a call
MOST_KEYS_KEPT = 8192  # the same, for the keys that written-out attention gathers
MOST_GRAPHS_KEPT = 64  # each setting of the sampler has its own
ASKS_AFTER = 2.0  # seconds of replaying eager work, before a step asks again whether compiling pays

Choose = Callable[[Tensor, list[Tensor], Tensor], Tensor]  # from logits, their numbers and the last step's tokens


class _Record(NamedTuple):
    graph: Graph
    result: Tensor
    buffer: Tensor
    choose: Choose | None  # which keeps the tensors that the graph reads


class Runner:
    """For one thread at a time. The graphs outlast a call, and serve the next if all lies where it lay before."""

    def __init__(self, model: Any, compiler: Compiler, findings: Findings, most_logits: int) -> None:
        self.model, self.compiler, self.findings, self.device = model, compiler, findings, model.device
        self.layers: list[LayerPages | None] = []
        self.drawn = _lasting(2 * most_logits, self.device)  # the last step's tokens, with room for padding
        self.places: Hashable = None
        self.records: dict[tuple[Sizes, Hashable], _Record] = {}  # by the choice too
        self.seen: set[Sizes] = set()
        self.is_eager, self.unasked = False, 0.0

    @contextlib.contextmanager
    def holding(self, pools: list[Pool], page: int, width: int, weights: Hashable, choice: Hashable) -> Iterator[None]:
        """`width` is the most pages of one request. `weights` tells where the model's tensors lie.

        `choice` tells how tokens are chosen. It is None if a CUDA graph cannot hold that.
        """
        try:
            self.layers = self.findings.allocate(pools, page, self.device)
            self.pools, self.page, self.width, self.clock = len(pools), page, width, time.perf_counter()
            self.may_capture = self.findings.can_be_captured and self.compiler.allows_replays()
            self.choice = choice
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
            self.seen = {each for each in self.seen if _is_kept(each)}
            if len(self.records) > MOST_GRAPHS_KEPT or not all(_is_kept(sizes) for sizes, _ in self.records):
                self.records = {}

    def tokens(self, chunks: list[Chunk], numbers: list[np.ndarray], choose: Choose) -> Tensor:
        """Those that `chunks` want. The next step may overwrite them. `choose` is given `numbers` on the device."""
        sizes, count = Sizes.of(chunks, self.width, self.pools, self.findings.has_tiles), len(numbers[0])
        is_decode = sizes.tokens == len(chunks)
        if may_capture := self.may_capture and sizes.tokens <= MOST_CAPTURED and (is_decode or not sizes.tiles):
            sizes = sizes.padded()
        record = self.records.get((sizes, self.choice)) if may_capture else None
        with state.suspended():
            buffer = record.buffer if record else _lasting(sizes.total, self.device)
            staged = inputs.staged(inputs.packed(chunks, sizes, self.page, numbers), self.device)
            buffer.copy_(staged, non_blocking=True)
        if record and not self._is_time_to_ask():
            record.graph.replay()
            result = record.result
        else:
            held = None if self.choice is None else choose
            result = self._run(step := self._step(buffer, sizes, is_decode, held))
            if may_capture and (sizes, self.choice) not in self.records:
                if is_decode or sizes in self.seen:  # the run before has built whatever it needs
                    self.records[sizes, self.choice] = _Record(*self._captured(step), buffer, held)
                self.seen.add(sizes)
        if self.choice is not None:
            return result[:count]
        return self._chosen(choose, result[:count], sizes.sections(buffer)) if count else self.drawn[:0]

    def _step(self, buffer: Tensor, sizes: Sizes, is_decode: bool, choose: Choose | None) -> Callable[[], Tensor]:
        """It gives the tokens, or without `choose` the logits."""
        kind = DecodeMask if is_decode and self.device.type == "cpu" else PagedMask
        engine = self.compiler.options["attention"]

        def step() -> Tensor:
            with state.suspended():
                given = inputs.arguments(buffer, sizes, self.page, self.layers, kind, engine)
                given["input_ids"] = inputs.filled(given["input_ids"], self.drawn)
            logits = self.model(**given).logits[0]
            return self._chosen(choose, logits, sizes.sections(buffer)) if choose else logits

        return step

    def _chosen(self, choose: Choose, logits: Tensor, sections: Sections) -> Tensor:
        tokens = choose(logits, [each[: len(logits)] for each in sections.for_choice], self.drawn)
        with state.suspended():
            return self.drawn[: len(tokens)].copy_(tokens)

    def _run(self, step: Callable[[], Tensor]) -> Tensor:
        budget = self.compiler.graphs.budget
        before, result = budget.seconds, step()
        if self.is_eager != (budget.seconds > before):  # so the blocks have been compiled, or no longer are
            self.is_eager, self.records = not self.is_eager, {}
        self.unasked, self.clock = 0.0, time.perf_counter()
        return result

    def _captured(self, step: Callable[[], Tensor]) -> tuple[Graph, Tensor]:
        other = next(iter(self.records.values()), None)
        return captured(step, self.device, other.graph.pool if other else torch.cuda.graph_pool_handle())

    def _is_time_to_ask(self) -> bool:
        """Replays of eager work count towards compiling."""
        if self.is_eager:
            before, self.clock = self.clock, time.perf_counter()
            self.compiler.graphs.budget.seconds += self.clock - before
            self.unasked += self.clock - before
        return self.unasked > ASKS_AFTER


def _is_kept(sizes: Sizes) -> bool:
    return sizes.tokens <= MOST_KEPT and sizes.tiles * sizes.keys <= MOST_KEYS_KEPT


def _lasting(count: int, device: torch.device) -> Tensor:
    """A later call may write to it, in inference mode or not."""
    with torch.inference_mode(False):
        return torch.empty(count, dtype=torch.long, device=device)
