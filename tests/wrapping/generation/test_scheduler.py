"""The scheduler, with a stand-in for the model in which a key is its request's tokens up to there."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bi_compile.kernels.attention.paged_op import NO_WINDOW
from bi_compile.wrapping.generation import scheduler as scheduling
from bi_compile.wrapping.generation.inputs import Sizes, packed
from bi_compile.wrapping.generation.pages import Pool
from bi_compile.wrapping.generation.scheduler import Chunk, Limits, Request, Scheduler

prompts = st.lists(st.integers(0, 1), min_size=1, max_size=30)  # which often begin alike


def request(row, prompt, steps):
    size = len(prompt)
    return Request(row, np.array([*prompt, *[0] * steps]), size, size, size - 1, size + steps - 1)


def run(scheduler, arrivals):
    """Returns the number of tokens that it has computed."""
    caches, page, computed = {each.pool: {} for each in scheduler.pools}, scheduler.limits.page, 0
    while (chunks := scheduler.next_step()) or arrivals:
        scheduler.waiting.extend(arrivals.pop(0) if arrivals else ())
        if not chunks:
            continue
        sizes = Sizes.of(chunks, 50, len(caches), has_tiles=False)
        assert sizes.tokens <= scheduler.limits.tokens and max(sizes.logits, len(chunks)) <= scheduler.limits.rows
        tokens, positions, kept, starts, lengths, _, pools, _ = sizes.sections(packed(chunks, sizes, page))
        owners = np.repeat(np.arange(sizes.requests), np.diff(starts))
        histories = [chunks[r].request.tokens[: at + 1].tolist() for r, at in zip(owners, positions, strict=True)]
        assert [each[-1] for each in histories] == tokens.tolist()
        for (pool, cache), (slots, table) in zip(caches.items(), pools, strict=True):
            assert len(set(slots)) == len(slots) and page <= min(slots) <= max(slots) < pool.pages * page
            cache.update(zip(slots, histories, strict=True))
            for chunk, pages, length in zip(chunks, table, lengths, strict=False):
                for at in range(max(chunk.start - pool.window + 1, 0), length):
                    assert cache[pages[at // page] * page + at % page] == chunk.request.tokens[: at + 1].tolist()
        for place in kept[: sum(each.stop - each.wanted for each in chunks)]:
            own = chunks[owners[place]].request
            assert positions[place] + 1 == own.known
            own.tokens[own.known], own.known = own.row + 2, own.known + 1
        computed += sizes.tokens
    return computed


@given(
    st.lists(st.lists(st.tuples(prompts, st.integers(1, 20)), max_size=4), max_size=8),
    st.builds(Limits, st.integers(1, 40), st.integers(1, 9), st.integers(1, 9)),
    st.lists(st.integers(0, 20), min_size=1, max_size=2),
    st.integers(1, 20),
    st.booleans(),
    st.booleans(),
)
def test_every_request_reads_its_own_keys_and_ends(arrivals, limits, spares, window, in_step, gathers):
    rows = iter(range(99))
    arrivals = [[request(next(rows), *each) for each in step] for step in arrivals]
    requests = [each for step in arrivals for each in step]
    longest = max((-(-each.end // limits.page) for each in requests), default=0)
    pools = [
        Pool(min(longest, Pool(0, seen).most_held(limits.tokens, limits.page)) + 1 + spare, seen)
        for spare, seen in zip(spares, (NO_WINDOW, window), strict=False)
    ]
    with mock.patch.multiple(scheduling, MOST_PADDING=0.2, FREE_KEYS=0, TURNOVER=3):
        run(scheduler := Scheduler(limits, pools, in_step, gathers), arrivals)
    assert all(each.known == len(each.tokens) for each in requests)
    assert [each.available for each in scheduler.pools] == [each.pages - 1 for each in pools]


@pytest.mark.parametrize("pools", [[], [Pool(24, 9)]], ids=["whole", "sliding"])
@pytest.mark.parametrize("rows", [1, 8])
def test_a_shared_prefix_is_computed_once_even_by_requests_that_never_meet(pools, rows):
    requests = [request(row, [1] * 32 + [row], 1) for row in range(8)]
    assert run(Scheduler(Limits(100, rows, 8), [Pool(40, NO_WINDOW), *pools]), [requests]) == 32 + 8


@pytest.mark.parametrize("pages", [99_999, 900], ids=["bound by rows", "bound by pages"])
def test_most_steps_of_a_long_job_are_full_decode_steps(pages):
    draw, scheduler, steps = np.random.default_rng(0), Scheduler(Limits(999, 256, 16), [Pool(pages, NO_WINDOW)]), []
    scheduler.waiting.extend(request(row, [row] * 20, draw.integers(1, 200)) for row in range(2000))
    while (chunks := scheduler.next_step()) and scheduler.waiting:
        steps.append((len(chunks), any(each.start < each.request.prompt for each in chunks)))
        for each in chunks:
            each.request.known += each.stop == each.request.known
    rows, mixed = np.mean(steps, 0)
    assert mixed < 0.2 and rows > (240 if pages > 900 else 125)


def test_a_prefix_whose_last_window_is_gone_is_computed_again():
    requests = [request(0, [1] * 8 + [0] * 30, 1), request(1, [1] * 9, 1)]
    assert run(Scheduler(Limits(4, 1, 2), [Pool(40, NO_WINDOW), Pool(7, 4)]), [requests]) == 38 + 9


@pytest.mark.parametrize("place", [0, 50, 100])
def test_one_long_prompt_does_not_pad_the_gathered_keys_of_many_short_ones(place):
    def gathered_and_steps(prompts):
        scheduler, keys = Scheduler(Limits(1024, 128, 32), [Pool(999, NO_WINDOW)], gathers=True), []
        scheduler.waiting.extend(request(row, each, 20) for row, each in enumerate(prompts))
        while chunks := scheduler.next_step():
            sizes = Sizes.of(chunks, 99, 1, has_tiles=True)
            keys.append(sizes.tiles * (sizes.height + scheduling.GATHERING) * sizes.keys)
            for each in chunks:
                each.request.known += each.stop == each.request.known
        return np.array([sum(keys), len(keys)])

    short, long = [[row] * 10 for row in range(100)], [-1] * 3000
    apart = gathered_and_steps(short) + gathered_and_steps([long])
    assert (gathered_and_steps([*short[:place], long, *short[place:]]) <= [2, 1.1] * apart).all()


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(1, 300)), min_size=1, max_size=9))
def test_each_token_is_a_query_in_a_tile_of_its_own_request(spans):
    chunks = [Chunk(request(0, [0] * 350, 1), start, start, start + count) for start, count in spans]
    for chunk in chunks:
        chunk.request.pages = [[1]]
    sizes = Sizes.of(chunks, 2, 1, has_tiles=True)
    sections = sizes.sections(packed(chunks, sizes, 400))
    (queries, owners, places), tokens = sections.tiles, np.arange(sizes.tokens)
    assert (queries.flatten()[places] == tokens).all() and (np.diff(queries) >= 0).all()
    assert (np.searchsorted(sections.starts, queries, "right") - 1 == owners[:, None]).all()
