"""Of several writes to one place the last stays, whatever the threads do."""

import pytest
import torch
from support import DEVICE, assert_same_bits, compiled, mixed
from torch._inductor.pattern_matcher import fwd_only
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule

from bi_compile.passes.inductor.driver import decompositions
from bi_compile.passes.overwrites import let_the_last_write_win

aten = torch.ops.aten


def settled(fn, *inputs):
    """The graph after the pass, and whether the pass changed it."""
    with FakeTensorMode() as mode:
        module = fwd_only(fn, [*map(mode.from_tensor, inputs)], get_decomp_fn=decompositions)
    size = len(module.graph.nodes)
    let_the_last_write_win(module.graph)
    return GraphModule(module, module.graph), len(module.graph.nodes) > size


COLLIDING = {
    "rows": lambda x, i, v: aten.index_put(x, [i], v[:, None, None]),
    "negative places": lambda x, i, v: aten.index_put(x, [None, i - i % 2 * 4], v[:, None]),
    "neighbouring indices": lambda x, i, v: aten.index_put(x, [None, i[:, None], i[:3]], v[:, None] * v[:3]),
    "indices apart": lambda x, i, v: aten.index_put(x, [i, None, i.flip(0)], v[:, None] * v[:4]),
    "index_copy": lambda x, i, v: x.index_copy(2, i, v.expand(4, 4, -1)),
    "scatter": lambda x, i, v: x.scatter(-2, i.view(2, 6, 1), v.view(2, 6, 1).repeat(2, 2, 2)),
    "a sort's order in another dimension": lambda x, i, v: x.scatter(0, x.argsort(1), x * 2),
}
DISTINCT = {
    "a cache's positions": lambda x, i, v: x.index_copy(1, torch.arange(2) + i[0] // 2, x[:, :2] * 2),
    "one position": lambda x, i, v: x.index_copy(1, i[:1], x[:, :1] * 2),
    "a router's choices": lambda x, i, v: x.scatter(2, x.topk(2).indices, x * 2),
    "an inverse order": lambda x, i, v: aten.index_put(v, [i.argsort()], v),
    "one value": lambda x, i, v: aten.index_put(x, [i], v[0]),
}


@pytest.mark.parametrize("name", COLLIDING | DISTINCT)
def test_only_writes_that_may_collide_are_settled_and_as_a_loop_would(name):
    fn, inputs = (COLLIDING | DISTINCT)[name], (torch.randn(4, 4, 4), torch.randint(4, (12,)), torch.randn(12))
    module, is_changed = settled(fn, *inputs)
    assert is_changed == (name in COLLIDING)
    assert_same_bits(module(*inputs), fn(*inputs))


def test_long_compiled_writes_keep_the_last_value():
    def fn(x, places):
        rows, empty = torch.arange(len(x), device=DEVICE)[:, None], x.new_zeros(len(x), 4)
        return empty.scatter(1, places, x), empty.index_put((rows, places), x)

    x, places = mixed(3, 200_000), torch.randint(4, (3, 200_000), device=DEVICE)
    want = torch.stack([row[each == place][-1] for row, each in zip(x, places, strict=True) for place in range(4)])
    run = compiled(fn, dynamic=True)
    for rows in (1, 3) * 15:
        assert_same_bits(run(x[:rows], places[:rows]), [want.view(3, 4)[:rows]] * 2)
