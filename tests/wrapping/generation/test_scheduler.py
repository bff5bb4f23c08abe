"""The scheduler, with a stand-in for the model in which a key is its request's tokens up to there."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bi_compile.wrapping.generation.inputs import Sizes, packed
from bi_compile.wrapping.generation.scheduler import Limits, Request, Scheduler

prompts = st.lists(st.integers(0, 1), min_size=1, max_size=30)  # which often begin alike


def request(row, prompt, steps):
    size = len(prompt)
    return Request(row, np.array([*prompt, *[0] * steps]), size, size, size - 1, size + steps - 1)


def run(scheduler, arrivals):
    """Returns the number of tokens that it has computed."""
    cache, page, computed = {}, scheduler.limits.page, 0
    while (chunks := scheduler.next_step()) or arrivals:
        scheduler.waiting.extend(arrivals.pop(0) if arrivals else ())
        if not chunks:
            continue
        sizes = Sizes.of(chunks, 50)
        assert sizes.tokens <= scheduler.limits.tokens and max(sizes.logits, len(chunks)) <= scheduler.limits.rows
        tokens, positions, slots, kept, table, starts, lengths = sizes.sections(packed(chunks, sizes, page))
        owners = np.repeat(np.arange(sizes.requests), np.diff(starts))
        histories = [chunks[r].request.tokens[: at + 1].tolist() for r, at in zip(owners, positions, strict=True)]
        assert [each[-1] for each in histories] == tokens.tolist() and len(set(slots)) == len(slots)
        cache |= dict(zip(slots, histories, strict=True))
        for chunk, pages, length in zip(chunks, table, lengths, strict=False):
            for at in range(length):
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
    st.integers(0, 20),
)
def test_every_request_reads_its_own_keys_and_ends(arrivals, limits, spare):
    rows = iter(range(99))
    arrivals = [[request(next(rows), *each) for each in step] for step in arrivals]
    requests = [each for step in arrivals for each in step]
    pages = max((-(-each.end // limits.page) for each in requests), default=0) + 1 + spare
    run(scheduler := Scheduler(limits, pages), arrivals)
    assert all(each.known == len(each.tokens) for each in requests)
    assert scheduler.pages.available == pages - 1


def test_a_shared_prefix_is_computed_once_even_by_requests_that_never_meet():
    for rows in (1, 8):
        requests = [request(row, [1] * 32 + [row], 1) for row in range(8)]
        assert run(Scheduler(Limits(100, rows, 8), 40), [requests]) == 32 + 8
