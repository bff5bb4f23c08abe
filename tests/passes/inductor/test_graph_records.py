"""A frequent call of a whole graph is repeated from a record of its launches, with the eager executor's bits."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_same_bits, compiled, mixed

from bi_compile import set_batch_invariant_mode
from bi_compile.passes.inductor import graph_recorder, graph_records
from bi_compile.passes.inductor.graph_records import RECORDED_CALL

LONG = 90 if DEVICE == "cpu" else 300  # within the memory that a record may take


@pytest.fixture
def repeats(monkeypatch):
    found, repeat = [], graph_records._repeat
    monkeypatch.setattr(graph_records, "_repeat", lambda *given: found.append(given[0]) or repeat(*given))
    return found


def block(x, mask, both, last):
    q, k = F.linear(F.rms_norm(x, [256]), both).unflatten(-1, (2, 4, 64)).permute(2, 0, 3, 1, 4)  # k has an offset
    attended = F.scaled_dot_product_attention(q.sin(), k, k * 0.5, mask).transpose(1, 2).flatten(2)
    return x + F.linear(F.silu(attended), last), attended.float().mean(-1)


def operands(length=20, dtype=torch.bfloat16, additive=False):
    mask = torch.rand(3, 1, length, length, device=DEVICE) > 0.3
    mask = torch.where(mask, 0.0, -torch.inf).to(dtype) if additive else mask
    return mixed(3, length, 256, dtype=dtype), mask, mixed(512, 256, dtype=dtype) / 64, mixed(256, 256, dtype=dtype)


def eagerly(function, *arguments):
    with set_batch_invariant_mode():
        return function(*arguments)


def recorded(function, arguments, **settings):
    graph = compiled(function, **settings)
    for _ in range(RECORDED_CALL):
        graph(*arguments)
    return graph


@pytest.mark.parametrize(("dtype", "additive"), [(torch.bfloat16, False), (torch.float32, True)])
def test_other_values_at_other_addresses_and_of_other_sizes(repeats, dtype, additive):
    graph = compiled(block, dynamic=True)
    calls = [operands(length, dtype, additive) for _ in range(RECORDED_CALL + 3) for length in (20, LONG)]
    assert_same_bits([graph(*each) for each in calls], [eagerly(block, *each) for each in calls])
    assert len(repeats) == 6


@pytest.mark.gpu
def test_a_record_serves_another_thread_another_stream_and_a_capture(repeats):
    given, others = operands(), operands()
    graph, want = recorded(block, given), eagerly(block, *others)
    with ThreadPoolExecutor(1) as thread:
        assert_same_bits(thread.submit(torch.no_grad()(graph), *others).result(), want)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        got = graph(*given)
    torch._foreach_copy_(given, others)
    captured.replay()
    assert_same_bits(got, want)
    assert len(repeats) == 2


def test_a_write_to_an_input_is_repeated(repeats):
    def accumulate(total, x, weight):
        return total.add_(F.linear(x, weight)).cos()

    (total, want), x, weight = [torch.zeros(5, 8, device=DEVICE) for _ in "ab"], mixed(5, 64), mixed(8, 64)
    graph = compiled(accumulate)
    for _ in range(RECORDED_CALL + 2):
        assert_same_bits((graph(total, x, weight), total), (eagerly(accumulate, want, x, weight), want))
    assert len(repeats) == 2


def test_an_input_that_is_not_aligned():
    x, *rest = operands()
    graph, shifted = recorded(block, (x, *rest)), x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    assert_same_bits(graph(shifted, *rest), eagerly(block, x, *rest))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_forward_graph_saves_what_its_backward_graph_needs(repeats, dynamic):
    @torch.enable_grad()
    def gradients(graph, x, mask, *weights):
        results = graph(x, mask, *weights)
        return results, torch.autograd.grad(results, (x, *weights), [torch.ones_like(each) for each in results])

    graph = compiled(block, dynamic=dynamic)
    calls = [[x.requires_grad_(x.is_floating_point()) for x in operands()] for _ in range(3)]
    want = [gradients(graph, *each) for each in calls]
    for _ in range(RECORDED_CALL):
        gradients(graph, *calls[0])
    repeats.clear()
    assert_same_bits([gradients(graph, *each) for each in calls], want)
    assert len(repeats) == (3 if DEVICE == "cpu" else 6)  # where the backward pass of attention makes a copy


def test_threads_repeat_a_record_side_by_side(repeats):
    calls = [operands() for _ in range(6)]
    graph, want = recorded(block, calls[0]), [eagerly(block, *each) for each in calls]
    with ThreadPoolExecutor(3) as threads:
        assert_same_bits([*threads.map(torch.no_grad()(lambda each: graph(*each)), calls * 20)], want * 20)
    assert len(repeats) == 120


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU does not recover")
def test_a_record_checks_indices_as_the_generated_code_does(repeats):
    table, ids = mixed(9, 8), torch.tensor([3, 8])
    graph = recorded(lambda ids, table: table[ids] + 1, (ids, table))
    with pytest.raises(RuntimeError, match="out of bounds"):
        graph(ids + 1, table)
    assert_same_bits(graph(ids - 1, table), table[ids - 1] + 1)
    assert len(repeats) == 2


UNUSUAL = {
    "a kernel of PyTorch's": lambda x, y: (x @ y).repeat(1, 64).sort().values + 1,
    "a constant": lambda x, y: (x @ y) * torch.tensor([float(each) for each in range(32)], device=DEVICE),
    "two results in one buffer": lambda x, y: (x @ y).split(16, 1),
    "an expanded part of a buffer": lambda x, y: (x @ y)[:1].expand(32, 32),
    "an input and a view of one": lambda x, y: (x @ y, x, y[3:].T),
    "a mask that the graph makes": lambda x, y: F.scaled_dot_product_attention(*[x[None, None]] * 3, x @ y > 0),
}


@pytest.mark.parametrize("function", UNUSUAL.values(), ids=UNUSUAL)
def test_what_a_record_could_miss(function):
    graph, given = recorded(function, (mixed(32, 32), mixed(32, 32))), (mixed(32, 32), mixed(32, 32))
    got, first = graph(*given), compiled(lambda x, y: function(x, y))(*given)
    assert_same_bits(got, eagerly(function, *given))
    assert got[0].untyped_storage().nbytes() == first[0].untyped_storage().nbytes()  # all that the kernels write


def test_inputs_that_share_memory_while_it_is_recorded():
    def both(x, y):
        return x.exp() + y

    graph, given = recorded(both, mixed(2, 4, 64).unbind()), (mixed(4, 64), mixed(4, 64))
    assert_same_bits(graph(*given), eagerly(both, *given))


CHANGES = {
    "dtype": torch.Tensor.bfloat16,
    "strides": lambda x: x.t().contiguous().t(),
    "shape": lambda x: x[:4].clone(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_weight_that_changes_in_place_is_noticed(change):
    layer, x = torch.nn.Linear(8, 8, device=DEVICE), mixed(4, 8)

    def run(x):
        return layer(x.to(layer.weight.dtype))

    graph = recorded(run, (x,))
    for each in layer.parameters():
        each.data = change(each.data)
    assert_same_bits(graph(x), eagerly(run, x))


def test_code_that_names_anything_else_is_left_as_it_is():
    def known(args):
        args.clear()

    def unknown(args):
        args[0].zero_()

    def hidden(args):
        return lambda: args[0].zero_()

    assert [graph_records.repeating(each, False, True) is each for each in (known, unknown, hidden)] == [0, 1, 1]


@pytest.mark.parametrize("seed", range(20))
def test_temporaries_share_memory_only_if_they_share_no_step(seed):
    draw, starts = random.Random(seed).randrange, sorted(random.Random(seed).choices(range(40), k=60))
    memories = [graph_recorder._Memory(0, draw(1, 5000), steps=[first, first + draw(6)]) for first in starts]
    size = graph_recorder._lay_out(memories)
    for a, b in itertools.combinations(memories, 2):
        assert a.steps[-1] < b.steps[0] or a.offset + a.size <= b.offset or b.offset + b.size <= a.offset
    assert all(each.offset % 512 == 0 and each.offset + each.size <= size for each in memories)
    assert size < sum(each.size for each in memories) / 2
