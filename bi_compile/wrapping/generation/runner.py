"""Runs one model's steps over its pages. On a GPU, steps of a size that comes again are replays of a CUDA graph."""

import contextlib
import functools
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bi_compile.eager import state
from bi_compile.wrapping.capture import Graph, HostWatch, captured
from bi_compile.wrapping.compiler import Compiler
from bi_compile.wrapping.generation import inputs
from bi_compile.wrapping.generation.choice import Choice, Rows
from bi_compile.wrapping.generation.inputs import Sizes
from bi_compile.wrapping.generation.pages import Pool
from bi_compile.wrapping.generation.scheduler import Chunk
from bi_compile.wrapping.generation.trial import Findings
from bi_compile.wrapping.hugging_face.paged import DecodeMask, LayerPages, PagedMask

MOST_CAPTURED = 1024  # tokens. A longer step keeps the GPU busy for as long as the host needs to launch it
MOST_KEPT = 64  # tokens. The memory of a larger graph is given back at the end of a call
MOST_KEYS_KEPT = 8192  # the same, for the keys that written-out attention gathers, and for a row's history
MOST_GRAPHS_KEPT = 64  # each setting of the sampler has its own
MOST_BYTES_KEPT = 2**28  # by all graphs, for their logits and their working memory
ASKS_AFTER = 2.0  # seconds of replaying eager work, before a step asks again whether compiling pays

Step = Callable[[], list[Tensor]]


class _Record(NamedTuple):
    graph: Graph
    results: list[Tensor]
    buffer: Tensor
    choice: Choice  # which keeps the tensors that the graph reads


class Runner:
    """For one thread at a time. The graphs outlast a call, and serve the next if all lies where it lay before."""

    def __init__(self, model: Any, compiler: Compiler, findings: Findings, most_logits: int) -> None:
        self.model, self.compiler, self.findings, self.device = model, compiler, findings, model.device
        self.layers: list[LayerPages | None] = []
        self.drawn = _lasting(2 * most_logits, self.device)  # the last step's tokens, with room for padding
        self.places: Hashable = None
        self.records: dict[tuple[Sizes, str], _Record] = {}  # by the choice's key too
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
            self.seen = {each for each in self.seen if _is_kept(each)}
            held = sum(each.graph.growth for each in self.records.values())
            are_many = len(self.records) > MOST_GRAPHS_KEPT or held > MOST_BYTES_KEPT
            if are_many or not all(_is_kept(sizes) for sizes, _ in self.records):
                self.records = {}

    def results(self, chunks: list[Chunk], numbers: list[np.ndarray], choice: Choice) -> list[Tensor]:
        """Those of `choice` for the logits that `chunks` want. The next step may overwrite them."""
        sizes = Sizes.of(chunks, self.width, self.pools, self.findings.has_tiles, choice.reads_history)
        is_decode = sizes.tokens == len(chunks)
        if may_capture := self.may_capture and sizes.tokens <= MOST_CAPTURED and (is_decode or not sizes.tiles):
            sizes = sizes.padded()
        else:
            sizes = sizes.narrowed(chunks)
        key = sizes, choice.key
        record = self.records.get(key) if may_capture else None
        with state.suspended():
            buffer = record.buffer if record else _lasting(sizes.total, self.device)
            staged = inputs.staged(inputs.packed(chunks, sizes, self.page, numbers), self.device)
            buffer.copy_(staged, non_blocking=True)
        if record and not self._is_time_to_ask():
            record.graph.replay()
            results = record.results
        else:
            watch, step = HostWatch(), functools.partial(self._step, buffer, sizes, is_decode, choice)
            is_due = may_capture and (is_decode or sizes in self.seen)
            results = self._run(functools.partial(step, watch) if is_due else step)
            if watch.needs_host:  # in another release of transformers, a processor might
                self.may_capture = False
            elif is_due and key not in self.records:  # the run before has built whatever it needs
                self.records[key] = _Record(*self._captured(step), buffer, choice)
            self.seen |= {sizes} if may_capture else set()
        return [each[: len(numbers[0])] for each in results]

    def _step(
        self, buffer: Tensor, sizes: Sizes, is_decode: bool, choice: Choice, watch: HostWatch | None = None
    ) -> list[Tensor]:
        kind = DecodeMask if is_decode and self.device.type == "cpu" else PagedMask
        with state.suspended():
            given = inputs.arguments(buffer, sizes, self.page, self.layers, kind, self.compiler.options["attention"])
            given["input_ids"] = inputs.filled(given["input_ids"], self.drawn)
            *numbers, history = sizes.sections(buffer).for_choice
            rows = Rows._make([*numbers, inputs.filled(history, self.drawn) if sizes.history else history])
        logits = self.model(**given).logits[0]
        with watch or contextlib.nullcontext():
            tokens, *kept = choice(logits, rows)
        with state.suspended():
            return [self.drawn[: len(tokens)].copy_(tokens), *kept]

    def _run(self, step: Step) -> list[Tensor]:
        budget = self.compiler.graphs.budget
        before, result = budget.seconds, step()
        if self.is_eager != (budget.seconds > before):  # so the blocks have been compiled, or no longer are
            self.is_eager, self.records = not self.is_eager, {}
        self.unasked, self.clock = 0.0, time.perf_counter()
        return result

    def _captured(self, step: Step) -> tuple[Graph, list[Tensor]]:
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
    return sizes.tokens <= MOST_KEPT and max(sizes.tiles * sizes.keys, sizes.history) <= MOST_KEYS_KEPT


def _lasting(count: int, device: torch.device) -> Tensor:
    """A later call may write to it, in inference mode or not."""
    with torch.inference_mode(False):
        return torch.empty(count, dtype=torch.long, device=device)
