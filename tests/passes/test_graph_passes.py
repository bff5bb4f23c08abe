"""The passes between the audit and code generation, on graphs of fake CUDA tensors."""

import flashinfer_stand_in
import pytest
import torch
from quantized_cases import case
from support import DEVICE, DIFFERENCE, assert_same_bits, compiled, mixed
from torch._inductor.pattern_matcher import fwd_only
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from bi_compile.kernels.attention import flashinfer_op as paged
from bi_compile.kernels.attention.flex import merge_block_lists
from bi_compile.kernels.attention.mask_summary import additive_mask, summarize_mask
from bi_compile.kernels.attention.op import attention, attention_backward, attention_by_head, attention_for_training
from bi_compile.kernels.attention.paged_op import paged_attention, write_pages
from bi_compile.kernels.attention.window_op import attention_in_window
from bi_compile.kernels.attention.written_out_op import paged_written_out_attention
from bi_compile.kernels.conv.op import convolution
from bi_compile.kernels.indexing.op import refuse
from bi_compile.kernels.matmul import routed_op as routed
from bi_compile.kernels.matmul.activated_op import activated_matmul
from bi_compile.kernels.matmul.anchored_op import anchored_matmul
from bi_compile.kernels.matmul.op import matmul, sibling_matmul
from bi_compile.kernels.pointwise.op import fence, no_constant_fold, realize, round_to_dtype, special_function
from bi_compile.kernels.quantized.op import LAYER, dequantize, quantized_matmul
from bi_compile.kernels.reduce.cpu_op import squared_distances
from bi_compile.kernels.reduce.groups_op import group_means
from bi_compile.kernels.reduce.op import exact_scatter_sum, exact_sum
from bi_compile.kernels.reduce.rows_op import add_rows
from bi_compile.kernels.runtime.library import PORTABLE, WRITTEN_IN_ATEN
from bi_compile.kernels.sampling.op import draw
from bi_compile.kernels.scan.op import scan, substitute
from bi_compile.kernels.selection.op import top_k
from bi_compile.passes.inductor.inlining import inline_kernels
from bi_compile.passes.nodes import named, value
from bi_compile.passes.numerics.duplicate_writes import put_beside_masks
from bi_compile.passes.numerics.experts import read_experts_in_place
from bi_compile.passes.numerics.rounding import prevent_constant_folding
from bi_compile.passes.optimize import decode_steps, materialize, merged_products
from bi_compile.passes.optimize.attention_inputs import (
    share_heads_in_products,
    share_mask_summaries,
    undo_repeated_heads,
)
from bi_compile.passes.optimize.materialize import realize_costly_broadcasts
from bi_compile.passes.pipeline import PostGrad, finish
from bi_compile.sampling import settings_for


def traced(fn):
    with FakeTensorMode():
        q, k = (torch.empty(2, heads, 5, 16, device="cuda") for heads in (6, 2))
        return fwd_only(fn, (q, k, torch.empty(2, 5, 5, dtype=torch.bool, device="cuda"))).graph


def calls(graph, operator):
    return graph.find_nodes(op="call_function", target=operator)


def interleaved(k):
    return k.unsqueeze(2).expand(-1, -1, 3, -1, -1).flatten(1, 2)


def tiled(k):
    return k.unsqueeze(1).expand(-1, 3, -1, -1, -1).flatten(1, 2)


@pytest.mark.parametrize(
    "keys, values, heads", [(interleaved, interleaved, 2), (tiled, tiled, 6), (interleaved, tiled, 6)]
)
def test_only_heads_that_repeat_in_groups_are_undone(keys, values, heads):
    graph = traced(lambda q, k, mask: attention(q, keys(k), values(k), None, None, True, None))
    undo_repeated_heads(graph)
    (node,) = calls(graph, attention)
    assert [operand.shape[1] for operand in value(node.args[1:3])] == [heads, heads]


def test_layers_share_the_summary_of_one_mask_but_not_of_two():
    def layers(q, k, mask):
        masks = [mask.unsqueeze(1), mask.unsqueeze(1), mask.flip(-1).unsqueeze(1), mask.mT.unsqueeze(1)]
        return [attention(q, k, k, each, None, False, None) for each in masks]

    graph = traced(layers)
    share_mask_summaries(graph)
    assert len(calls(graph, summarize_mask)) == 2
    inline_kernels(graph)
    graph.lint()
    assert not any(node.target in WRITTEN_IN_ATEN for node in graph.nodes)
    first, second, third, fourth = (node.args[4] for node in calls(graph, attention))
    assert first is second is not third
    assert third is not fourth is None  # an input that one call reads is left to that call


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_gathered_experts_are_read_in_place(device):
    def experts(x, weights, ids):
        picked = torch.ops.aten.index(weights, [ids])
        pairs = [(picked, x.view(3, 8, 1)), (x.unsqueeze(1).exp(), picked.expand(3, 8, 8).view(3, 8, 8))]
        pairs += [(picked, picked), (x.unsqueeze(1), picked.mT), (x.unsqueeze(1), picked.narrow(2, 0, 4))]
        return [anchored_matmul(a, b, None, x.dtype, False) for a, b in pairs]

    with FakeTensorMode():
        x, weights = torch.empty(3, 8, device=device), torch.empty(4, 8, 8, device=device)
        graph = fwd_only(experts, (x, weights, torch.empty(3, dtype=torch.long, device=device))).graph
    read_experts_in_place(graph)
    graph.eliminate_dead_code()
    assert [value(node.args[1]).stride() for node in calls(graph, routed.gather_matmul)] == [(64, 1, 8), (64, 8, 1)]
    assert [x.shape for x in value(graph.output_node().args[0])[:3]] == [(3, 8, 1), (3, 1, 8), (3, 8, 8)]


def test_a_product_reads_repeated_heads_once():
    def layer(q, k):
        repeated = k[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2)
        others = repeated.transpose(0, 1), repeated.view(2, 6, 4, 16).mT.reshape(2, 6, 8, 8), k.repeat(1, 3, 1, 1)
        return [anchored_matmul(q, b.flatten(0, 1), None, q.dtype, False) for b in (repeated, repeated.mT, *others)]

    operands = mixed(12, 5, 8), mixed(2, 2, 8, 8)
    with FakeTensorMode() as mode:
        module = fwd_only(layer, [*map(mode.from_tensor, operands)])
    share_heads_in_products(module.graph)
    module.graph.eliminate_dead_code()
    module.recompile()
    assert [len(value(node)) for node in calls(module.graph, anchored_matmul)] == [4, 4, 12, 12, 12]
    assert_same_bits(module(*operands), layer(*operands))


def test_quantized_layers_are_grouped_if_their_inputs_are_worked_out_alike():
    def layers(x, codes, scales):
        def layer(index, rows):
            tensors = [codes[index], scales[index], *[None] * 5]
            return quantized_matmul(rows, None, None, "", tensors, *form, x.dtype, False, False)[0]

        inputs = x.clamp(max=1), x.clamp(max=2), x.clamp(max=1), x.clamp(max=1), x.clamp(max=1)
        return [layer(index, rows) for index, rows in enumerate(inputs)]

    weight, form, _ = case("int4", 5, 8, 128, device=DEVICE)
    operands = mixed(3, 128), *weight[:2]
    with FakeTensorMode() as mode:
        module = fwd_only(layers, [*map(mode.from_tensor, operands)])
    merged_products.group_quantized_products(module.graph)
    module.graph.eliminate_dead_code()
    module.recompile()
    assert [len(named(node).layers) // LAYER for node in calls(module.graph, quantized_matmul)] == [3, 1, 1]
    assert_same_bits(module(*operands), layers(*operands))


def test_a_paged_step_takes_the_extremes_of_long_rows_in_pieces(monkeypatch):
    def extremes(x):
        return x.amax(-1, keepdim=True), x.amin(1), x.amax(0), x.amax(), x[:, :4096].amax(1), x[:, 1:].amax(1)

    x = mixed(3, 14336)
    with FakeTensorMode() as mode:
        module = fwd_only(extremes, [mode.from_tensor(x)])
    monkeypatch.setattr(materialize, "is_decode_step", lambda _: True)
    materialize.spread_long_extremes(module.graph)
    module.recompile()
    assert len(calls(module.graph, torch.ops.aten.unfold.default)) == 2
    assert_same_bits(module(x), extremes(x))


def test_products_of_one_input_with_weights_are_grouped():
    def layer(x, w, bias):
        q, k, v, gate = (matmul(x.view(-1, 8), w[i].T, None, x.dtype, False).exp() for i in range(4))
        return q, k, v, gate, matmul(x.view(-1, 8), w[0], bias, x.dtype, False), matmul(q, w[1], None, x.dtype, False)

    with FakeTensorMode():
        graph = fwd_only(layer, [torch.empty(shape, device="cuda") for shape in [(3, 1, 8), (4, 8, 8), (8,)]]).graph
    merged_products.group_sibling_products(graph)
    graph.eliminate_dead_code()
    graph.lint()
    assert [len(node.args[1]) for node in calls(graph, sibling_matmul)] == [3]
    assert len(calls(graph, matmul)) == 3


@pytest.mark.parametrize("is_paged", [False, True])
def test_only_weights_that_a_paged_step_leaves_alone_are_read_early(monkeypatch, is_paged):
    def layer(weight, written, activation, x, pages, table):
        x = paged_attention(x, pages, pages, table, table[0], table[1:, 0].expand(2), 9, None) if is_paged else x
        matrices = weight, written, activation, weight.T.exp()
        products = [matmul(x[:, place], b.T, None, x.dtype, False) for place, b in enumerate(matrices)]
        return products, written.copy_(activation)

    monkeypatch.setattr(decode_steps, "static_inputs", lambda: [0, 1])
    with FakeTensorMode(), torch.device("cuda"):
        inputs = [*map(torch.empty, [(8, 8)] * 3 + [(2, 4, 8), (3, 16, 4, 8)]), torch.empty(2, 3, dtype=torch.long)]
        graph = make_fx(layer)(*inputs).graph
    merged_products.group_sibling_products(graph)
    early = [named(node).matrices[0].args[0] for node in calls(graph, sibling_matmul) if named(node).settled]
    assert early == graph.find_nodes(op="placeholder")[:is_paged]


@pytest.mark.parametrize("rows", [2, 33])
def test_another_decode_step_reads_weights_early_only_behind_a_fence(rows):
    def step(x, other, weight, written, strided):
        def linear(x, b):
            return matmul(x, b.permute(1, 0), None, x.dtype, False)

        for _ in range(5):
            x = linear(x, weight).exp()
        unsettled = written, strided.view(8, 8), weight[:].exp()
        overwritten = torch.ops.aten.copy(x, other)
        return [linear(x + 1, b) for b in unsettled], linear(overwritten, weight), written.copy_(weight[:] * 2)

    with FakeTensorMode(), torch.device("cuda"):
        inputs = *map(torch.empty, [(rows, 8)] * 2 + [(8, 8)] * 2), torch.empty_strided((8, 2, 4), (16, 4, 1))
        graph = make_fx(step)(*inputs).graph
    merged_products.group_sibling_products(graph)
    early = [named(node).matrices[0].args[0] for node in calls(graph, sibling_matmul) if named(node).settled]
    x, _, weight, *_ = graph.find_nodes(op="placeholder")
    assert early == [weight] * 6 * (rows == 2)
    assert [node.args[0] for node in calls(graph, fence)] == [x, *calls(graph, torch.ops.aten.copy.default)] * (
        rows == 2
    )


def test_only_a_costly_factor_of_a_large_product_is_stored():
    def scale(x, angle):
        return x * angle.cos(), x * (angle + 1), x[:4] * angle.sin(), x * exact_sum(x, [1], False, "any").rsqrt()

    with FakeTensorMode():
        graph = fwd_only(scale, [torch.empty(4096, 512), torch.empty(512)]).graph
    realize_costly_broadcasts(graph)
    assert [node.args[0].target for node in calls(graph, realize)] == [torch.ops.aten.cos.default]


def test_a_stored_factor_keeps_its_strides():
    with FakeTensorMode():
        graph = fwd_only(lambda a, b: [x.cos().expand(64, -1, -1) for x in (a.T, b)], [torch.empty(256, 128)] * 2).graph
    realize_costly_broadcasts(graph)
    assert [value(node.args[0]).stride() for node in calls(graph, torch.ops.aten.expand.default)] == [
        (1, 128),
        (128, 1),
    ]
    assert len(calls(graph, realize)) == 2


def test_layers_read_one_stored_copy_of_a_costly_factor():
    def layers(x, angle):
        table = angle.cos()
        return x * table[None] * table[None]

    with FakeTensorMode():
        graph = fwd_only(layers, [torch.empty(4096, 512), torch.empty(512)]).graph
    realize_costly_broadcasts(graph)
    assert [len(stored.users) for node in calls(graph, realize) for stored in node.users] == [2]


def test_the_last_pass_rounds_each_16_bit_result_and_no_other():
    with FakeTensorMode():
        graph = fwd_only(lambda x, y: (x.sin().T * x).cos() + y.exp(), (torch.empty(3, 3).half(), torch.empty(3))).graph
    PostGrad(None)(graph)
    finish(graph)
    rounded_ones = [node.args[0].target.overloadpacket.__name__ for node in calls(graph, round_to_dtype)]
    assert rounded_ones == ["sin", "mul", "cos"]


@pytest.mark.parametrize("device, hidden", [("cuda", ["cpu", "cuda"]), ("cpu", [])])
def test_a_graph_for_a_gpu_hides_the_operands_of_its_functions_even_on_the_cpu(device, hidden):
    with FakeTensorMode():
        graph = fwd_only(
            lambda x, n: n.tan() * x.atan() + x.exp(), (torch.empty(3, device=device), torch.empty(()))
        ).graph
    prevent_constant_folding(graph)
    assert [value(node).device.type for node in calls(graph, no_constant_fold)] == hidden


def test_a_hidden_operand_keeps_its_value():
    def fn(x):
        return [no_constant_fold(each) for each in (x, x[0], x.bfloat16(), x.double(), x.long(), x > 0)]

    x = torch.cat([mixed(40), torch.tensor([-0.0, 1e-42], device=DEVICE)])
    assert_same_bits(compiled(fn)(x), fn(x))


def test_every_operator_passes_opcheck(install_flashinfer):
    install_flashinfer(flashinfer_stand_in.module())
    x, mask = mixed(2, 4, 5, 16), torch.rand(2, 1, 5, 5, device=DEVICE) > 0.3
    ids, seeds = torch.arange(4, device=DEVICE), torch.randint(99, (2, 5, 4), dtype=torch.int32, device=DEVICE)
    weight, form, _ = case("nf4, nested", 8, 64, device=DEVICE)
    samples = {
        quantized_matmul: (mixed(3, 64), None, None, "", [*weight, mixed(8)], *form, x.dtype, False, False),
        dequantize: ([*weight], *form, torch.float16),
        matmul: (x[0], x[1].mT, x[0, 0, 0, :5], torch.float32, False),
        attention: (x, x[:, :2], x[:, 2:], mask, None, False, 0.3),
        attention_by_head: (x, x[:, :2], x[:, 2:], mask, None, False, 0.3),
        group_means: (x, 2),
        attention_for_training: (x, x[:, :2], x[:, 2:], mask, None, False, 0.3, seeds, 0.5),
        attention_backward: (x, x, x, x[..., :5], None, False, None, None, 0, x, x[..., 0].abs(), x[..., 1], True),
        routed.ragged_matmul: (x[0, 0], x[1, 0].mT, ids.int(), False),
        exact_sum: (x.mT, [1, 3], True, "any"),
        additive_mask: (mask, torch.float16),
        summarize_mask: (additive_mask(mask, torch.float32),),
        realize: (x,),
        fence: (x,),
        sibling_matmul: (x[0, 0], [x[1, 0].T, x[1, 1].T], [], False, False),
        activated_matmul: (x[0, 0].half(), [x[1, 0].T.half(), x[1, 1].T.half()], [], DIFFERENCE),
        round_to_dtype: (x.half(),),
        no_constant_fold: (x,),
        special_function: (x.mT.abs() + 2, "zeta", [], [x.mT.abs() + 1]),
        put_beside_masks: (x, [ids[:2] == 1, None, ids], x[0, :, 0]),
        exact_scatter_sum: (x[0, 0, 0], ids.repeat(4), x[0, 0, 1, :5]),
        squared_distances: (x[0].cpu(), x[1, :, :3].cpu()),
        add_rows: (x[0, 0].cpu(), ids.cpu() // 2, x[1, 0, :4].cpu()),
        convolution: (x[None], mixed(6, 1, 2, 2, 16), None, [2, 3, 4], [1] * 3, [0] * 3, [1] * 3, [1] * 3, False),
        routed.grouped_matmul: (x[0, 0], x[1].mT, ids.int(), False),
        routed.gather_matmul: (x[0, 0, :4], x[1].mT, ids, False),
        anchored_matmul: (x[0], x[1].mT, None, x.dtype, False),
        paged.page_table: (x, x[:, :2], mask, False),
        paged.flashinfer_attention: (x, x[:, :2], x[:, 2:], mask, [], False, 0.3),
        draw: (x[0, 0], *settings_for(x[0, 0], top_k=3)),
        merge_block_lists: ([ids[None], ids[None] % 2], [ids.expand(1, 4, 4)] * 2),
        refuse: (ids, ids < 0, ""),
        scan: (x, 2, "cumsum"),
        top_k: (x.mT, 3),
        substitute: (x[0], x[1, :, :, :5], False),
        write_pages: (x.clone(), x.clone(), x[0], x[1], ids),
        paged_attention: (x[0], x, x, ids[None, :2], ids.new_tensor([0, 4]), ids.new_tensor([7]), 3, None),
        paged_written_out_attention: (x[0], x, x, ids[None, :2], ids[:2] * 4, ids[:1] + 7, 3, 0.3, 5.0, x[0, 0, :, 0]),
        paged.flashinfer_paged_attention: (x[0], x, x, ids[None, :2], ids[:2] * 4, ids[:1] + 7, 2**30, None),
        attention_in_window: (x, x[:, :2], x[:, 2:], mask, ids.new_full((1, 5), 9), 5, 0.3),
    }
    samples |= {PORTABLE[operator]: samples[operator] for operator in PORTABLE}
    defined = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("bi_compile::")}
    assert {operator.name() for operator in (*samples, paged.refused_gradient)} == defined  # which only raises
    for operator, arguments in samples.items():
        torch.library.opcheck(operator, arguments)


def test_a_convolutions_input_is_not_shared_with_a_write_in_place():
    def fn(x, weight, index):
        hidden = x.relu()
        copy = hidden.clone()
        copy[index] = torch.conv2d(hidden, weight, padding=1)[:1]
        return torch.conv2d(copy, weight, padding=1) + hidden

    inputs = mixed(2, 8, 6, 6).round(), mixed(8, 8, 3, 3).round(), torch.tensor([0], device=DEVICE)
    assert_same_bits(compiled(fn)(*inputs), fn(*(x.cpu() for x in inputs)).to(DEVICE) + 0.0)


def test_a_large_strided_view_reads_its_own_storage():
    def fn(x):
        inverse = torch.ones_like(x) / x
        return inverse[3:].as_strided((1024, 1024), (1, 1), 3) + 1, inverse

    x = mixed(4096)
    windows, inverse = compiled(fn)(x)
    assert_same_bits(windows, inverse[3:].unfold(0, 1024, 1)[:1024] + 1)
