"""Operators whose inputs do not fit the case table: fused layers, experts and quantized products."""

import copy

import pytest
import torch
from support import DEVICE, assert_close_to, assert_same_bits, compiled_on_gpu, mixed, rewritten
from tiny_models import TEXT, build, padded, prompt, wrap
from torch import nn


def padding_mask():
    return torch.arange(9, device=DEVICE) >= torch.tensor([[9], [4], [7]], device=DEVICE)


@pytest.mark.parametrize("norm_first", [False, True])
def test_an_encoder_layers_fast_path_has_the_bits_of_its_training_path(norm_first):
    layer = nn.TransformerEncoderLayer(32, 4, 48, 0.0, batch_first=True, norm_first=norm_first, device=DEVICE)
    x, run = mixed(3, 9, 32), rewritten(layer, dynamic=True)
    with torch.enable_grad():
        slow = run(x, src_key_padding_mask=padding_mask())
    layer.eval()
    assert_same_bits(run(x, src_key_padding_mask=padding_mask()), slow)
    torch.testing.assert_close(slow[0], layer(x)[0])


@pytest.mark.parametrize("need_weights", [False, True])
def test_multi_head_attentions_fast_path(need_weights):
    layer, x = nn.MultiheadAttention(32, 4, batch_first=True, device=DEVICE).eval(), mixed(3, 9, 32)

    def attend(x, mask):
        return layer(x, x, x, key_padding_mask=mask, need_weights=need_weights)

    got = rewritten(attend)(x, padding_mask())
    torch.testing.assert_close(got, attend(x, padding_mask()))
    assert_same_bits(rewritten(attend)(x[1:2, :4].clone(), None)[0], got[0][1:2, :4])


def test_grouped_and_batched_experts_agree():
    model = build("mixtral", **TEXT, num_key_value_heads=2, num_local_experts=4)
    inputs, results = padded([prompt(7), prompt(7)]) | {"use_cache": False}, []
    for implementation in ("grouped_mm", "batched_mm"):
        model.set_experts_implementation(implementation)
        results.append(compiled_on_gpu(model)(**inputs).logits)
    assert_same_bits(*results)
    torch.testing.assert_close(results[0], model(**inputs).logits)


@pytest.mark.parametrize("by_row", [False, True])
def test_an_8_bit_float_product(by_row):
    a, b = mixed(48, 64, dtype=torch.float8_e4m3fn), mixed(32, 64, dtype=torch.float8_e4m3fn).T
    scale_a, scale_b = (mixed(*shape).abs() for shape in ([(48, 1), (1, 32)] if by_row else [(), ()]))
    run = rewritten(lambda a, scale: torch._scaled_mm(a, b, scale, scale_b, out_dtype=torch.bfloat16))
    assert_close_to(run(a, scale_a), a.double() @ b.double() * scale_a * scale_b, 1)
    assert_same_bits(run(a[:16], scale_a[:16] if by_row else scale_a), run(a, scale_a)[:16])
    if torch.__version__ < "2.14":  # Dynamo does not trace the public function
        return
    kind = nn.functional.ScalingType.RowWise if by_row else nn.functional.ScalingType.TensorWise
    public = rewritten(lambda a: nn.functional.scaled_mm(a, b, scale_a, kind, scale_b, kind))
    assert_same_bits(public(a), run(a, scale_a))


def test_an_8_bit_integer_product_is_exact():
    a, b = torch.randint(-128, 128, (2, 32, 32), dtype=torch.int8)
    assert_same_bits(rewritten(torch._int_mm)(a.to(DEVICE), b.to(DEVICE)).cpu(), a.int() @ b.int())


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "proj_size": 24}),
        (nn.LSTM, {"bias": False}),
        (nn.GRU, {"num_layers": 2}),
        (nn.RNN, {"bidirectional": True}),
        (nn.RNN, {"nonlinearity": "relu"}),
    ],
)
def test_recurrent_layers_through_wrap(kind, arguments, without_inductor):
    layer, x = kind(40, 64, batch_first=True, device=DEVICE, **arguments), mixed(3, 3, 40)
    want = copy.deepcopy(layer).cpu()(x.cpu())
    torch.testing.assert_close(wrap(layer)(x), want, check_device=False)
    assert_same_bits(layer(x[1:].clone())[0], layer(x)[0][1:])
