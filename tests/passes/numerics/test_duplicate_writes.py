"""Of several writes to one place the last stays, whatever the threads do."""

import pytest
import torch
from support import DEVICE, assert_same_bits, compiled, mixed
from torch._inductor.pattern_matcher import fwd_only
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule

from bi_compile.passes.inductor.driver import decompositions
from bi_compile.passes.nodes import tensors
from bi_compile.passes.numerics.duplicate_writes import let_the_last_write_win

aten = torch.ops.aten


def settled(fn, *inputs):
    """The graph after the pass, and whether the pass changed it."""
    with FakeTensorMode() as mode:
        module = fwd_only(fn, [*map(mode.from_tensor, inputs)], get_decomp_fn=decompositions)
    before = str(module.graph)
    let_the_last_write_win(module.graph)
    return GraphModule(module, module.graph), str(module.graph) != before


COLLIDING = {
    "rows": lambda x, i, v: aten.index_put(x, [i], v[:, None, None]),
    "negative places": lambda x, i, v: aten.index_put(x, [None, i - i % 2 * 4], v[:, None]),
    "neighbouring indices": lambda x, i, v: aten.index_put(x, [None, i[:, None], i[:3]], v[:, None] * v[:3]),
    "indices apart": lambda x, i, v: aten.index_put(x, [i, None, i.flip(0)], v[:, None] * v[:4]),
    "index_copy": lambda x, i, v: x.index_copy(2, i, v.expand(4, 4, -1)),
    "scatter": lambda x, i, v: x.scatter(-2, i.view(2, 6, 1), v.view(2, 6, 1).repeat(2, 2, 2)),
    "a sort's order in another dimension": lambda x, i, v: x.scatter(0, x.argsort(1), x * 2),
    "a sort's values": lambda x, i, v: aten.index_put(v, [i.sort().values], v),
    "a run through 0": lambda x, i, v: aten.index_put(v[:4], [torch.arange(-4, 4)], v[:8]),
    "a run with gaps": lambda x, i, v: aten.index_put(v[:4], [torch.arange(-4, 4)[::2]], v[:4]),
    "a mask of one": lambda x, i, v: aten.index_put(x, [v[:4] == v[1], None, i], v[:, None]),
    "a mask of two dimensions": lambda x, i, v: aten.index_put(x, [x[0] > 0, i[:, None]], v[:, None]),
    "few writes": lambda x, i, v: aten.index_put(x.repeat(1, 9, 9), [None, i.int() * 7, i.int()], v),
    "a sparse scatter": lambda x, i, v: x.repeat(1, 99, 1).scatter(1, i.view(2, 6, 1), v.view(2, 6, 1)),
}
DISTINCT = {
    "a cache's positions": lambda x, i, v: x.index_copy(1, torch.arange(2) + i[0] // 2, x[:, :2] * 2),
    "one position": lambda x, i, v: x.index_copy(1, i[:1], x[:, :1] * 2),
    "a router's choices": lambda x, i, v: x.scatter(2, x.topk(2).indices, x * 2),
    "an inverse order": lambda x, i, v: aten.index_put(v, [i.argsort()], v),
    "one value": lambda x, i, v: aten.index_put(x, [i], v[0]),
    "masks alone": lambda x, i, v: aten.index_put(x, [v[:4] > 0, None, v[:4] == v[1]], v[:4]),
    "no place": lambda x, i, v: x.scatter(1, i[:0], x),
}


@pytest.mark.parametrize("name", COLLIDING | DISTINCT)
def test_only_writes_that_may_collide_are_settled_and_as_a_loop_would(name):
    fn, inputs = (COLLIDING | DISTINCT)[name], (torch.randn(4, 4, 4), torch.randint(4, (12,)), torch.randn(12))
    module, is_changed = settled(fn, *inputs)
    assert is_changed == (name in COLLIDING)
    assert_same_bits(module(*inputs), fn(*inputs))


def test_few_writes_to_a_huge_tensor_take_no_table_of_its_size_and_no_32_bit_places():
    x, i = torch.empty(50_000, 50_000, device="meta"), torch.empty(9, dtype=torch.int32, device="meta")
    module, _ = settled(lambda x, i, v: aten.index_put(x, [i, i], v), x, i, i.float())
    made = tensors(*(node for node in module.graph.nodes if node.op == "call_function"))
    assert {(each.dtype, each.numel() > 9) for each in made} == {(torch.long, False), (x.dtype, False), (x.dtype, True)}


def test_long_compiled_writes_keep_the_last_value():
    def fn(x, places):
        rows, empty = torch.arange(len(x), device=DEVICE)[:, None], x.new_zeros(len(x), 4)
        return empty.scatter(1, places, x), empty.index_put((rows, places), x)

    x, places = mixed(3, 200_000), torch.randint(4, (3, 200_000), device=DEVICE)
    want = torch.stack([row[each == place][-1] for row, each in zip(x, places, strict=True) for place in range(4)])
    run = compiled(fn, dynamic=True)
    for rows in (1, 3) * 15:
        assert_same_bits(run(x[:rows], places[:rows]), [want.view(3, 4)[:rows]] * 2)


def test_compiled_writes_that_are_sparse_or_beside_a_mask_keep_the_last_value():
    def fn(x, places):
        sparse = x.new_zeros(2, 2**21).scatter(1, places * 999, x)
        return sparse, x[:, :4].index_put((torch.arange(2, device=x.device) == 1, places[1]), x[1])

    x, places = mixed(2, 1000), torch.randint(4, (2, 1000), device=DEVICE)
    assert_same_bits([each.cpu() for each in compiled(fn, dynamic=True)(x, places)], fn(x.cpu(), places.cpu()))
