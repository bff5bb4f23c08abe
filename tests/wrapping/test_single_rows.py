"""A single row, or a single token, costs a wrapped model no graph of its own."""

import logging

import pytest
import torch
import transformers
from repeated_models import Block, eager_twin, generate, gradients, stack
from support import DEVICE, assert_same_bits, mixed, slow
from tiny_models import TEXT, build, graphs, llama, padded, prompt
from torch import nn

from bi_compile import wrap
from bi_compile.wrapping import regions, single_rows

pytestmark = pytest.mark.usefixtures("no_graphs_yet")


@pytest.mark.parametrize("first", [(1, 7), (1, 1), (2, 1)])
def test_a_small_first_call_without_a_mask_costs_no_graph(with_our_pointwise, first):
    model = llama(num_hidden_layers=2)
    twin, model = eager_twin(model), wrap(model, compile=True)
    for ids in (torch.stack([prompt(length) for _ in range(rows)]) for rows, length in (first, (3, 9), (1, 5))):
        assert_same_bits(model(ids).logits, twin(ids).logits)
    assert graphs() == 1


def test_a_first_call_of_one_token_costs_no_graph_beside_hooks(only_dynamo):
    model, ids = llama(num_hidden_layers=2), prompt(3)[None]
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda _, __, x: 2 * x)
    wrap(model, compile=True)(ids[:, :1])
    assert graphs() == 0
    model(ids)
    assert graphs() == 1


@pytest.mark.parametrize("layer", [0, 1])
def test_a_first_call_of_one_token_has_the_executor_of_later_ones_if_that_shows(
    with_our_pointwise, layer, recwarn, monkeypatch
):
    """The first block is traced, and compiled for its hook. After its eager call, the second must stay eager too.

    As on a GPU, the rotary embedding is traced before them, and speaks for no block.
    """
    monkeypatch.setattr("bi_compile.wrapping.hugging_face.rope.delays_the_gpu", lambda part: hasattr(part, "inv_freq"))
    model, ids = llama(num_hidden_layers=2), prompt(3)[None]
    model.model.layers[layer].mlp.register_forward_hook(lambda _, __, x: x + torch.compiler.is_compiling())
    twin, model = eager_twin(model), wrap(model, compile=True)
    first = model(ids[:, :1]).logits
    assert_same_bits([model(ids).logits[:, :1], model(ids[:, :1]).logits], [first, first])
    assert torch.equal(first, twin(ids[:, :1]).logits) == (layer == 1)
    assert sum("asks whether it is being compiled" in str(each.message) for each in recwarn) == layer


def tokens(rows):
    return padded([prompt(9 + row) for row in range(rows)], "right")


def with_answers(inputs):
    return inputs | {"decoder_input_ids": inputs["input_ids"][:, :5]}


def images(rows):
    return {"pixel_values": mixed(rows, 3, 32, 32)}


def encoder(kind, **changes):
    return lambda: build(kind, auto=transformers.AutoModel, **changes)


def moving(_, x):
    return x.transpose(0, 1).contiguous().transpose(0, 1).contiguous() + x[:, :1].flatten().view(-1, 1, 8)


def decoder():
    return nn.TransformerDecoder(nn.TransformerDecoderLayer(16, 2, 32, batch_first=True, device=DEVICE), 2).eval()


def length_first():
    layer = nn.TransformerEncoderLayer(16, 2, 32, device=DEVICE)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval()


def padded_columns(rows):
    return {"src": mixed(7, rows, 16), "src_key_padding_mask": torch.arange(7, device=DEVICE).expand(rows, 7) > 4}


PAIR = TEXT | {"num_hidden_layers": 2}


STAGE = {"hidden_sizes": [16], "depths": [2], "num_stages": 1}


OTHER_KINDS = {
    "convolutions": (encoder("convnext", **STAGE), images),
    "expanded masks": (encoder("swin", image_size=32, embed_dim=16, depths=[2], num_heads=[2], window_size=4), images),
    "shared distances": (encoder("deberta-v2", **PAIR, relative_attention=True, pos_att_type=["c2p"]), tokens),
    "shared positions": (encoder("modernbert", **PAIR, cls_token_id=1, sep_token_id=2), tokens),
    "a shared bias": (lambda: build("t5", auto=transformers.AutoModelForTextEncoding, d_model=8, num_layers=3), tokens),
    "two shared biases": (encoder("t5", d_model=8, num_layers=3), lambda rows: with_answers(tokens(rows))),
    "positions by place": (lambda: build("gpt2", vocab_size=500, n_embd=64, n_layer=2, n_head=4), tokens),
    "a chunked scan": (lambda: build("mamba2", **PAIR, num_heads=8, head_dim=32, n_groups=1, chunk_size=8), tokens),
    "rows that are moved": (lambda: stack(2, moving), lambda rows: {"x": mixed(rows, 5, 8)}),
    "PyTorch's decoder": (decoder, lambda rows: {"tgt": mixed(rows, 7, 16), "memory": mixed(rows, 9, 16)}),
    "the length first": (length_first, padded_columns),
    "a bias for each head": (lambda: build("bloom", vocab_size=500, hidden_size=64, n_layer=2, n_head=4), tokens),
    "a memory format": (lambda: build("qwen3_5_text", **PAIR, full_attention_interval=2), tokens),
}  # fmt: skip
QUICK = "convolutions", "rows that are moved", "the length first"


@pytest.mark.parametrize("rows", [(1, 20, 3), slow((3, 1, 20))])
@pytest.mark.parametrize("kind", [kind if kind in QUICK else slow(kind) for kind in OTHER_KINDS])
def test_other_kinds_of_layer_need_no_graph_for_another_batch(with_our_pointwise, kind, rows):
    make, inputs_of = OTHER_KINDS[kind]
    twin, counts = eager_twin(model := make()), []
    wrap(model, compile=True)
    for inputs in map(inputs_of, rows):
        assert_same_bits(model(**inputs)[0], twin(**inputs)[0])
        counts.append(graphs())
    assert counts == counts[:1] * 3 and counts[0]


@pytest.mark.slow
@pytest.mark.parametrize("rows", [(1, 20), (5, 1)])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_one_graph_from_inductor_convolves_one_row_and_several(rows, memory_format):
    def convolve(block, x):
        wide = x[:1].expand(len(x), -1, -1, -1).reshape(-1, 6, 8).view_as(x)
        wide = wide.transpose(0, 1).contiguous().transpose(0, 1) + x[:, :1].flatten().view(-1, 1, 6, 8)
        return block.convolution(x + wide).to(torch.float32, memory_format=memory_format)

    model = stack(2, convolve)
    for block in model.blocks:
        block.convolution = nn.Conv2d(4, 4, 3, padding=1, device=DEVICE).to(memory_format=memory_format)
    twin, model = eager_twin(model), wrap(model, compile=True)
    for x in (mixed(count, 4, 6, 8).contiguous(memory_format=memory_format).requires_grad_() for count in rows):
        assert_same_bits(*(gradients(each, lambda: each(x)) for each in (model, twin)))  # noqa: B023
    assert graphs() == 1


@pytest.mark.slow
def test_a_trace_for_one_row_that_has_to_be_repeated_prints_no_error(only_dynamo, monkeypatch):
    """The table does not fit the larger batch that is traced."""
    printed, model = [], Block(lambda block, x: x[:, 0] @ block.table.T @ x[:, 0])
    model.table = nn.Parameter(mixed(1, 8))
    monkeypatch.setattr(logging.getLogger("torch._subclasses.fake_tensor"), "handle", printed.append)
    wrap(model, compile=True)(mixed(1, 3, 8))
    assert (printed, graphs()) == ([], 1)


@pytest.mark.parametrize("rows", [(1, 5), (5, 1)])
def test_a_program_that_branches_on_one_row_gets_both_branches(with_our_pointwise, rows):
    model = stack(2, lambda _, x: x + 1 if len(x) == 1 else x * len(x))
    twin, model = eager_twin(model), wrap(model, compile=True)
    for x in (mixed(count, 8) for count in rows):
        assert_same_bits(model(x), twin(x))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [(1, 5), (5, 1)])
def test_one_graph_from_inductor_serves_one_row_and_several(rows):
    model = llama(torch.bfloat16, num_hidden_layers=2).train()
    twin, model = eager_twin(model), wrap(model, compile=True)
    for inputs in (padded([prompt(20 + row) for row in range(count)]) for count in rows):
        assert_same_bits(*(gradients(each, lambda: each(**inputs, use_cache=False).logits) for each in (model, twin)))  # noqa: B023
    assert graphs() == 1


@pytest.mark.slow
@pytest.mark.parametrize("rows", [(1, 5), (5, 1)])
def test_inductor_reshapes_one_row_and_several_in_one_graph(rows):
    twin = eager_twin(model := decoder())
    wrap(model, compile=True)
    for inputs in ([mixed(count, length, 16).requires_grad_() for length in (7, 9)] for count in rows):
        with torch.enable_grad():
            assert_same_bits(model(*inputs), twin(*inputs))
    assert graphs() == 1


@pytest.mark.slow
@pytest.mark.parametrize("rows", [(1, 5), (5, 1)])
def test_the_gradient_of_a_repeat_needs_no_graph_for_a_single_row(rows):
    def repeated(block, x):
        return x @ block.layer.weight[None, :4].repeat(len(x), 2, 1) + block.layer.weight[0, :4].repeat(len(x), 4, 2)

    twin, model = eager_twin(model := Block(repeated)), wrap(model, compile=True)
    for x in (mixed(count, 4, 8) for count in rows):
        with torch.enable_grad():
            assert_same_bits(*(torch.autograd.grad(each(x).sum(), each.layer.weight) for each in (model, twin)))
    assert graphs() == 1


@pytest.mark.parametrize("counts", [(), (2,), (1, 1), (3, 0), (2, 1, 3), (2, 2, 1, 2), (-1, 1)])
@pytest.mark.parametrize("x", [torch.tensor(3.0), torch.arange(6.0).view(2, 3).T, torch.ones(1, 1)], ids=range(3))
def test_the_repeat_that_is_traced_is_pytorchs(x, counts):
    if len(counts) < x.ndim or -1 in counts:
        with pytest.raises(RuntimeError):
            single_rows._repeat(x, counts)
    else:
        assert torch.equal(got := single_rows._repeat(x, counts), x.repeat(counts))
        assert got.is_contiguous() and got.data_ptr() != x.data_ptr()


@pytest.mark.parametrize("squeeze", [torch.squeeze, lambda x: x.squeeze(0), lambda x: x.clone().squeeze_((0, -1))])
@pytest.mark.parametrize("rows", [(1, 5), (5, 1)])
def test_squeeze_sees_a_size_of_one(only_dynamo, squeeze, rows):
    model = wrap(Block(lambda _, x: x.new_tensor(squeeze(x).ndim)), compile=True)
    assert [int(model(mixed(count, 3, 8))) for count in rows] == [2 + (count > 1) for count in rows]


@pytest.mark.parametrize("then", [lambda _, x: x.squeeze().view_as(x), lambda _, x: x + 1 if len(x) == 1 else x])
def test_a_single_row_that_needs_a_graph_of_its_own_waits_until_that_pays(with_our_pointwise, due, then):
    twin = eager_twin(model := stack(2, then).requires_grad_(False))
    wrap(model, compile=True)(mixed(5, 3, 8))
    assert_same_bits(model(x := mixed(1, 3, 8)), twin(x))
    assert graphs() == 1
    due.append(True)
    assert_same_bits(model(x), twin(x))
    assert graphs() > 1


def test_a_single_row_with_gradients_does_not_wait(only_dynamo):
    model = wrap(stack(2, lambda _, x: x + 1 if len(x) == 1 else x), compile=True)
    with torch.enable_grad():
        model(mixed(5, 8).requires_grad_())
        model(mixed(1, 8).requires_grad_())
    assert graphs() > 1


@pytest.mark.parametrize("rows", [1, 4])
def test_a_decoder_leaves_out_no_single_row(with_our_pointwise, rows):
    generate(wrap(model := llama(num_hidden_layers=2), compile=True), *[7] * rows)
    model(**padded([prompt(7)] * rows))
    own = [each for each in regions._regions[type(model.model.layers[0])].values() if each.has_graphs()]
    assert own and not any(each.leaves_out_one_row for each in own)


@pytest.mark.parametrize("shape", [lambda x: (len(x), -1, 4), lambda x: (-1, len(x), 4), lambda x: (len(x), -1)])
def test_a_reshape_that_keeps_the_shape_is_a_view_and_another_is_not(with_our_pointwise, shape):
    def overwrite(_, x):
        y = x.clone().mT
        y.reshape(shape(y)).zero_()
        return x + y.mT

    model = stack(2, overwrite)
    twin, model = eager_twin(model), wrap(model, compile=True)
    for x in (mixed(3, 4, 8), mixed(2, 4, 8)):
        assert_same_bits(model(x), twin(x))
    assert graphs()
