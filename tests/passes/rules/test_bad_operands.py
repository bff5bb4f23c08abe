"""What eager PyTorch rejects is rejected, and no kernel is reached with operands that it was not built for."""

import bad_operands
import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, DIFFERENCE, assert_accurate, assert_same_bits, compiled, mixed, python, rewritten, slow
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from bi_compile.kernels.attention.flashinfer_op import flashinfer_attention, page_table
from bi_compile.kernels.attention.mask_summary import summarize_mask
from bi_compile.kernels.attention.op import attention, attention_backward, attention_for_training
from bi_compile.kernels.conv.op import convolution
from bi_compile.kernels.indexing.op import in_range
from bi_compile.kernels.matmul import routed_op as routed
from bi_compile.kernels.matmul.activated_op import activated_matmul
from bi_compile.kernels.matmul.op import matmul, sibling_matmul
from bi_compile.kernels.reduce.cpu_op import squared_distances
from bi_compile.kernels.reduce.op import exact_scatter_sum, exact_sum
from bi_compile.kernels.reduce.rows_op import add_rows
from bi_compile.kernels.sampling.op import draw
from bi_compile.kernels.scan.op import scan, substitute
from bi_compile.kernels.selection.op import top_k
from bi_compile.sampling import settings_for

aten = torch.ops.aten
QUICK = ("addmm", "mv", "index_add", "scatter_add", "nll_loss_forward", "_softmax", "polar")


def faults(verdicts):
    return [(name, verdict) for name, verdict in verdicts if verdict.startswith(bad_operands.FAULTS)]


def unreached(operator):
    """Eager has these on a GPU alone, or not at all. They share their checks with others."""
    is_for_gpus = operator in (aten._scaled_mm_v2.default, aten._weight_int4pack_mm.default)
    return is_for_gpus or operator._overloadname == "dtype" or operator.namespace == "bitsandbytes"


@pytest.mark.parametrize(
    "operator", [op if op._opname in QUICK else slow(op) for op in bad_operands.RULES if not unreached(op)], ids=str
)
def test_a_rule_raises_where_eager_does(operator):
    assert faults(bad_operands.spoiled(operator)) == []


def test_the_sweep_reaches_every_rule():
    """Or add a row to tests/cases.py."""
    assert [op for op in bad_operands.RULES if op not in bad_operands.valid_calls() and not unreached(op)] == []


def test_the_sweep_finds_a_rule_that_does_not_check(monkeypatch):
    for check in ("floats", "require"):
        monkeypatch.setattr(f"bi_compile.passes.rules.reductions.{check}", lambda *_: None)
    assert faults(bad_operands.spoiled(aten._softmax.default))


@pytest.mark.slow
def test_the_error_inputs_of_the_operator_database_raise():
    pytest.importorskip("expecttest")
    verdicts = list(bad_operands.error_inputs())
    assert len(verdicts) > 30
    assert faults(verdicts) == []


@pytest.mark.parametrize("weight", [torch.bfloat16, torch.float64, torch.long, torch.bool], ids=str)
def test_a_linear_layer_rejects_an_input_of_another_dtype(weight):
    with pytest.raises(Exception, match=rf"same dtype.*{str(weight).removeprefix('torch.')}"):
        compiled(lambda x, w: F.linear(x, w))(mixed(4, 8), mixed(3, 8).to(weight))


LENIENT = {
    "a bias that eager adds apart": lambda x: F.linear(x.transpose(0, 1), x[0], x[0, 0, :5].half()),
    "einsum over one element": lambda x: torch.einsum("ik,kj", x[0, :, :1], x[1, :1].double()),
    "a solve of two dtypes": lambda x: torch.linalg.solve_triangular(x[0, :, :5].exp(), x[1].double(), upper=True),
    "an index from the end": lambda x: x.index_put([torch.tensor([-1, 0, -1])], torch.tensor(2.0), accumulate=True),
    "an ignored class": lambda x: F.nll_loss(x[0, :2], torch.tensor([-7, 1], device=DEVICE), ignore_index=-7),
}


@pytest.mark.parametrize("name", LENIENT)
def test_what_eager_accepts_is_accepted(name):
    x = mixed(3, 5, 8)
    torch.testing.assert_close(rewritten(LENIENT[name])(x), LENIENT[name](x), rtol=1e-4, atol=1e-4)


def test_16_bit_attention_takes_a_float32_mask():
    q, mask = mixed(2, 2, 5, 16, dtype=torch.bfloat16), mixed(5, 5).bfloat16()
    run = rewritten(lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask))
    assert_same_bits(run(q, mask.float()), run(q, mask))


def calls():
    """A valid call of each operator, in which no size may change alone."""
    q, k, a, b = mixed(2, 4, 5, 16), mixed(2, 2, 7, 16), mixed(3, 5, 8), mixed(3, 8, 6)
    mask, ends, rows = mixed(2, 4, 5, 7), torch.tensor([1, 2, 5], device=DEVICE), q[..., 0]
    visible, geometry = mask[:, :1] > 0, ([1] * 3, [0] * 3, [1] * 3, [1] * 3)
    return {
        matmul: (a, b, b[0, 0], torch.float32, False),
        sibling_matmul: (a[0], [b[0], b[1]], [b[0, 0], b[0, 1]], False, False),
        activated_matmul: (a[0].half(), [*b[:2].half()], [*b[0, :2].half()], DIFFERENCE),
        attention: (q, k, k, mask, summarize_mask(mask), False, None),
        attention_for_training: (q, k, k, mask, None, False, None, rows.mT.int(), 0.5),
        attention_backward: (q, k, k, mask, None, False, None, rows.int(), 0.5, q, rows, rows, True),
        flashinfer_attention: (q, k, k, None, page_table(q, k, visible, False), False, None),
        convolution: (mixed(1, 1, 3, 3, 4), mixed(6, 1, 2, 2, 2), b[0, 0], [1, 2, 2], *geometry, False),
        routed.grouped_matmul: (a[0], b, ends, False),
        routed.ragged_matmul: (a[0], b[0], ends, False),
        routed.gather_matmul: (a[:, 0], b, ends % 3, False),
        substitute: (a, a[..., :5], False),
        scan: (a, 2, "cumsum"),
        top_k: (a, 3),
        draw: (a[0], *settings_for(a[0])),
        exact_sum: (a, [2], False, "any"),
        exact_scatter_sum: (a[:, 0, 0], ends, b[0, 0]),
        squared_distances: (a.cpu(), a.cpu()),
        add_rows: (a[0].cpu(), ends.cpu() % 3, a[:, 0].cpu()),
    }


SPOILERS = {
    "dtype": lambda x: x.to(torch.int16),
    "float": lambda x: x.double(),
    "device": lambda x: x.to("meta"),
    "rank": lambda x: x[None, None, None] if x.ndim == 1 else x[0],
    "size": lambda x: torch.cat([x, x[..., :1]], -1),
}
# These changes leave a call valid: a size that no other operand has, or anything about an only operand.
FREE = {
    "size": {
        *((operator, 0) for operator in (scan, exact_sum, substitute, draw, top_k)),
        *((operator, 1) for operator in (routed.grouped_matmul, routed.ragged_matmul, routed.gather_matmul)),
        *((operator, 2) for operator in (attention, attention_for_training, routed.ragged_matmul, exact_scatter_sum)),
    },
    "float": {(scan, 0), (exact_sum, 0), (draw, 0), (top_k, 0)},
    "device": {(scan, 0), (exact_sum, 0), (top_k, 0)},
    "rank": {(top_k, 0)},
}


@pytest.mark.parametrize("how", SPOILERS)
@pytest.mark.parametrize("traced", [False, True], ids=["run", "traced"])
def test_an_operator_rejects_each_spoiled_operand(how, traced):
    for operator, arguments in calls().items():
        leaves, shape = tree_flatten(arguments)
        for place, x in enumerate(leaves):
            if torch.is_tensor(x) and (operator, place) not in FREE.get(how, ()):
                spoiled = tree_unflatten([*leaves[:place], SPOILERS[how](x), *leaves[place + 1 :]], shape)
                if traced:
                    spoiled = tree_map_only(torch.Tensor, FakeTensorMode().from_tensor, spoiled)
                with pytest.raises(RuntimeError, match=f"{operator.name()} expected .*, but got"):
                    operator(*spoiled)


def test_the_checks_pass_valid_calls_and_add_no_guard():
    for operator, arguments in calls().items():
        if operator is exact_scatter_sum:  # its body is its fake
            continue
        shapes = ShapeEnv(duck_shape=False)
        fakes = tree_map_only(torch.Tensor, lambda x: x.clone(memory_format=torch.contiguous_format), arguments)
        operator(*tree_map_only(torch.Tensor, FakeTensorMode(shape_env=shapes).from_tensor, fakes))
        assert shapes.guards == [], operator


@pytest.mark.parametrize(
    "call",
    [
        lambda x: matmul(x, x, None, torch.float16, False),
        lambda x: matmul(x.double(), x.double(), None, torch.bfloat16, False),
        lambda x: matmul(x.long(), x.long(), None, torch.long, False),
        lambda x: sibling_matmul(x, [x] * 4, [], False, False),
        lambda x: sibling_matmul(x, [x, x], [x[0]], False, False),
        lambda x: attention(x.expand(1, 3, 4, 4), *[x.expand(1, 2, 4, 4)] * 2, None, None, False, None),
        lambda x: attention(*[x.expand(1, 1, 4, 4)] * 4, None, True, None),
        lambda x: routed.gather_matmul(x, x[None][:0], x[0].long(), False),
        lambda x: scan(x, 0, "sum"),
        lambda x: top_k(x, 5),
        lambda x: top_k(x[0, 0], 1),
        lambda x: substitute(x[None].half(), x[None].half(), False),
    ],
)
def test_an_operator_rejects_what_it_has_no_kernel_for(call):
    with pytest.raises(RuntimeError, match=r"bi_compile::\w+ expected"):
        call(mixed(4, 4))


def test_sizes_that_follow_the_data_are_checked_when_the_graph_runs():
    @torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
    def run(a, chosen, b, product=rewritten(lambda a, chosen, b: matmul(a[:, chosen], b, None, a.dtype, False))):  # noqa: B008
        return product(a, chosen, b)

    a, b, places = mixed(3, 8), mixed(4, 5), torch.arange(8, device=DEVICE)
    assert_accurate(run(a, places < 4, b), lambda a, b: a[:, :4] @ b, a, b)
    with pytest.raises(RuntimeError, match="expected the shapes"):
        run(a, places < 6, b)


def test_attention_without_keys_gives_zeros():
    q = mixed(1, 2, 3, 16)
    out, lse = attention_for_training(q, q[:, :, :0], q[:, :, :0], None, None, False, None, None, 0.0)
    assert_same_bits((out, lse), (q.new_zeros(1, 3, 2, 16), q.new_full((1, 3, 2), torch.inf)))


def test_an_index_for_a_gpu_stays_out_of_range_without_a_wait():
    index = in_range(
        "index_add", torch.tensor([-1, 0, 3]).as_subclass(type("Far", (torch.Tensor,), {"is_cpu": False})), 4
    )
    assert index.tolist() == [-5, 0, 3]


INDEXED = """
import sys, torch, torch.nn.functional as F
torch.set_num_threads(2)
device, offsets = sys.argv[1], torch.arange(0, 3000, 3, device=sys.argv[1])
users = {
    "index_add": lambda x, i: x.index_add(0, i, x),
    "integer_index_add": lambda x, i: x.long().index_add(0, i, x.long()),
    "scatter_add": lambda x, i: x.scatter_add(0, i[:, None].expand_as(x), x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i[:, None].expand_as(x), x, "mean"),
    "embedding_bag": lambda x, i: F.embedding_bag(i, x, offsets),
    "nll_loss": lambda x, i: F.nll_loss(x, i, reduction="none"),
    "put": lambda x, i: x.put(i * x.numel() * 2, x[:, 0], accumulate=True),
}
x, index = torch.randn(3000, 64, device=device), torch.zeros(3000, dtype=torch.long, device=device)
run = torch.compile(users[sys.argv[2]], backend="batch_invariant", fullgraph=True)
for value in map(int, sys.argv[3:]):
    index[5] = value
    try:
        run(x, index).cpu()
        print("accepted")
    except RuntimeError as error:
        print("raised" if "out of range" in str(error) or "assert" in str(error) else repr(error))
"""
USERS = ["index_add", "integer_index_add", "scatter_add", "scatter_reduce", "embedding_bag", "nll_loss", "put"]


@pytest.mark.slow
@pytest.mark.parametrize("name", USERS)
def test_a_bad_index_raises_through_inductor_and_the_process_lives(name, tmp_path):
    assert python(INDEXED, tmp_path, "cpu", name, "-1", "3000", "0") == ["raised", "raised", "accepted"]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", USERS)
def test_a_gpu_asserts_on_a_negative_index(name, tmp_path):
    words = python(INDEXED, tmp_path, "cuda", name, "0", "-1")
    assert [word for word in words if word in ("accepted", "raised")] == ["accepted", "raised"]
