"""Models that the real libraries have quantized."""

import copy
import json
import logging
import re

import pytest
import torch
import transformers
from quantized_models import (
    QUANTIZED,
    by_bitsandbytes,
    by_compressed_tensors,
    by_torchao,
    load,
    save_mxfp4,
)
from support import DEVICE, assert_same_bits, changed, compiled, mixed, python, slow
from tiny_models import padded, prompt
from typer.testing import CliRunner

import bi_compile
from bi_compile import UncoveredOpError, set_batch_invariant_mode
from bi_compile.command.app import app
from bi_compile.passes.rules import quantized as rules
from bi_compile.quantization.models import plain_parts

pytestmark = pytest.mark.filterwarnings("error::bi_compile.InvarianceWarning")
EACH_LIBRARY = "bitsandbytes nf4", "torchao int8 rows", "compressed FP8_BLOCK", "fp8 experts", "mxfp4 experts"
KEPT = {"return_dict_in_generate": True, "output_logits": True, "do_sample": False, "max_new_tokens": 4}
every_scheme = pytest.mark.parametrize("name", QUANTIZED)


@pytest.fixture
def graphs(request):
    """Inductor's on a GPU."""
    if DEVICE == "cpu":
        request.getfixturevalue("with_our_pointwise")


def dequantized(name, layer):
    """By the library itself."""
    if name.startswith("bitsandbytes"):
        from bitsandbytes import functional

        if "int8" in name:
            return functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
        state = copy.copy(layer.weight.quant_state)
        state.dtype = torch.float32
        return functional.dequantize_4bit(layer.weight.data, state)
    if name == "torchao int4":  # which has no `dequantize`
        return torch.nn.functional.linear(torch.eye(layer.in_features, device=DEVICE).bfloat16(), layer.weight).T
    if name == "torchao plain int4":  # which has none either
        codes, scales, shifts = layer.weight.qdata, layer.weight.scale.T.double(), layer.weight.zero_point.T.double()
        groups = torch.stack([codes << 4 >> 4, codes >> 4], 2).view(*scales.shape, -1)
        return (groups * scales[..., None] + shifts[..., None]).flatten(1)
    if name.startswith("torchao"):
        return layer.weight.dequantize()
    if name.startswith("compressed"):
        from compressed_tensors.compressors import decompress_module

        decompress_module(twin := copy.deepcopy(layer))
        return twin.weight
    return from_fp8(layer.weight, layer.weight_scale_inv)


def from_fp8(codes, scales):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None)._dequantize_one(codes, scales)


def held_bytes(model):
    return sum(part.nbytes for each in model.parameters() for part in plain_parts(each))


@pytest.mark.parametrize("name", [name for name in QUANTIZED if name != "mxfp4 experts"])
def test_a_layer_is_the_product_with_the_librarys_own_weight(name, tmp_path):
    """Quantized rows are within their own step of the exact ones."""
    model, path = QUANTIZED[name](tmp_path), "model.layers.1.self_attn.k_proj"
    layer, x = model.get_submodule(path), torch.randn(2, 9, 256, device=DEVICE).bfloat16()
    exact = x.double() @ dequantized(name, layer).double().T + layer.bias
    bound = 0.04 if re.search("FP8|fp8 [rbe]", name) else 0.015 if re.search("A8|(8|c) rows|s int8$", name) else 0.005
    bi_compile.wrap(model, compile=False)
    assert (layer(x) - exact).norm() <= bound * exact.norm()


@pytest.mark.parametrize("name", ["fp8 experts", "mxfp4 experts"])
def test_experts_are_those_that_transformers_decodes(name, tmp_path):
    config = transformers.FineGrainedFP8Config if name.startswith("fp8") else transformers.Mxfp4Config
    model, twin = QUANTIZED[name](tmp_path), load(tmp_path, quantization_config=config(dequantize=True))
    x, weights = torch.randn(9, 256, device=DEVICE).bfloat16(), torch.rand(9, 2, device=DEVICE).bfloat16()
    chosen = torch.rand(9, 4, device=DEVICE).topk(2).indices
    twin.set_experts_implementation("eager")
    exact = twin.double().model.layers[1].mlp.experts(x.double(), chosen, weights.double())
    got = bi_compile.wrap(model, compile=False).model.layers[1].mlp.experts(x, chosen, weights)
    assert (got - exact).norm() <= (0.06 if name.startswith("fp8") else 0.01) * exact.norm()
    assert held_bytes(model.model.layers[1].mlp.experts) < 0.15 * held_bytes(twin.model.layers[1].mlp.experts)


@every_scheme
def test_generation_is_invariant_and_the_weights_stay_packed(name, tmp_path, caplog):
    caplog.set_level(logging.INFO, "bi_compile")
    model, prompts = QUANTIZED[name](tmp_path), [prompt(length) for length in (5, 40, 1, 33)]
    before, batch = held_bytes(model), padded(prompts)
    together = bi_compile.wrap(model, compile=False).generate(**batch, **KEPT)
    assert not [each for each in caplog.messages if re.search("own loop|slower", each)]
    logits, alone = torch.stack(together.logits, 1), model.generate(**padded(prompts[:1]), **KEPT, disable_compile=True)
    assert_same_bits(torch.stack(alone.logits, 1)[0], logits[0], "alone")
    whole = model(
        together.sequences,
        attention_mask=torch.cat([batch["attention_mask"], batch["attention_mask"].new_ones(4, 4)], 1),
    )
    assert_same_bits(whole.logits[:, -5:-1].float(), logits, "prefill")
    assert held_bytes(model) == before


@pytest.mark.parametrize("name", [name if name in EACH_LIBRARY else slow(name) for name in QUANTIZED])
def test_torch_compile_has_the_bits_of_the_mode(name, tmp_path, graphs):
    model, batch = QUANTIZED[name](tmp_path), padded([prompt(5), prompt(19)])
    before, twin = held_bytes(model), QUANTIZED[name](tmp_path / "twin")
    got = compiled(model)(**batch, use_cache=False).logits
    with set_batch_invariant_mode():
        assert_same_bits(got[1], twin(**batch, use_cache=False).logits[1])
    assert held_bytes(model) == before


@pytest.mark.parametrize("name", [name if name == "torchao int8 weights" else slow(name) for name in QUANTIZED])
def test_compiled_generation_has_the_eager_bits(name, tmp_path, graphs):
    model, batch = QUANTIZED[name](tmp_path), padded([prompt(5), prompt(19)])
    want = bi_compile.wrap(model, compile=False).generate(**batch, **KEPT).logits
    assert_same_bits(bi_compile.wrap(model, compile=True).generate(**batch, **KEPT).logits, want)


@pytest.mark.parametrize("preset", ["W8A8", "FP8_DYNAMIC", "FP8_BLOCK", "FP8"])
def test_rows_get_the_codes_of_compressed_tensors(preset, tmp_path):
    from bi_compile.quantization import compressed_tensors as ours

    layer = bi_compile.wrap(by_compressed_tensors(preset, tmp_path)).model.layers[0].mlp.up_proj
    from compressed_tensors.quantization import forward_quantize

    x, scheme = mixed(1, 9, 256, dtype=torch.bfloat16) * 3, vars(layer)[ours._SCHEME]
    x[0, 3] = 0
    codes, scales = ours._quantized(scheme.rows, scheme.group or layer.input_scale, x[0])
    got = codes.float().view(9, scales.shape[1], -1) * scales[..., None]
    assert torch.equal(
        got.view_as(x).to(x.dtype), forward_quantize(layer, x, "input", layer.quantization_scheme.input_activations)
    )


@pytest.mark.parametrize("name", ["quantize_4bit", "quantize_blockwise"])
def test_blocks_that_reach_across_rows_are_refused(name):
    quantize, x = getattr(pytest.importorskip("bitsandbytes.functional"), name), mixed(4, 128)
    quantize(x, blocksize=64)  # which builds the library's tables
    with set_batch_invariant_mode():
        assert_same_bits(*(quantize(each, blocksize=64)[1].absmax[:2] for each in (x, x[:1])))
        with pytest.raises(UncoveredOpError, match="from one row into the next"):
            quantize(x[:, :96].contiguous(), blocksize=64)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("N", "K", "block"), [(601, 352, 64), (520, 192, 256), (601, 331, 64), (1100, 80, 128)])
def test_blocks_that_reach_across_rows_are_read_without_a_whole_copy(N, K, block, nested, monkeypatch):
    functional, decoded = pytest.importorskip("bitsandbytes.functional"), [0]
    codes, state = functional.quantize_4bit(mixed(N, K), blocksize=block, compress_statistics=nested, quant_type="nf4")
    x, bias, weight = mixed(3, 1, K), mixed(N), functional.dequantize_4bit(codes, state).double()
    stock = rules.dequantize
    monkeypatch.setattr(rules, "dequantize", lambda *given: decoded.append((made := stock(*given)).numel()) or made)
    with set_batch_invariant_mode():
        got = pytest.importorskip("bitsandbytes").matmul_4bit(x, codes.t(), state, bias=bias)
    exact, scale = x.double() @ weight.T + bias, x.double().abs() @ weight.T.abs() + bias.abs()
    assert ((got - exact).abs() <= 2e-6 * scale).all()
    assert 0 < max(decoded) < N * K / 4 if K % 32 else decoded == [0]


def test_the_levels_are_those_of_bitsandbytes():
    from bi_compile.kernels.quantized.weight import CODES

    levels_of = pytest.importorskip("bitsandbytes.functional").get_4bit_type
    for name in ("nf4", "fp4"):
        assert torch.equal(torch.tensor(CODES[name].levels), levels_of(name, "cpu"))


@pytest.mark.parametrize(
    "name", ["bitsandbytes nf4", slow("compressed W8A8"), slow("torchao int8 weights"), slow("fp8 blocks")]
)
def test_lora_trains_with_the_same_gradients_in_both_executors(name, tmp_path, graphs):
    import peft

    model, ids = QUANTIZED[name](tmp_path), prompt(24).view(2, 12)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model, found = peft.get_peft_model(model, config), []
    for compiles in (False, True):
        with torch.enable_grad():
            output = bi_compile.wrap(model, compile=compiles)(ids, labels=ids, use_cache=False)
            output.loss.backward()
        found.append([each.grad for each in model.parameters() if each.requires_grad])
        assert_same_bits(output.logits[1:], model(ids[1:]).logits, "inference")
        model.zero_grad()
    assert_same_bits(*found)
    assert len(found[0]) == 8 and all(each.any() for each in found[0])


@pytest.mark.parametrize("name", ["bitsandbytes nf4", "compressed W4A16_ASYM", "compressed W8A8", "torchao int8 rows"])
def test_the_gradient_of_the_input_is_that_of_the_dequantized_layer(name, tmp_path):
    layer = QUANTIZED[name](tmp_path).model.layers[0].self_attn.k_proj
    weight = dequantized(name, layer).double()
    x, gradient = mixed(5, 256, dtype=torch.bfloat16).requires_grad_(), mixed(5, 128, dtype=torch.bfloat16)
    with torch.enable_grad():
        bi_compile.wrap(layer, compile=False)(x).backward(gradient)
    assert (x.grad - gradient.double() @ weight).norm() <= 0.005 * x.grad.norm()
    assert not layer.bias.requires_grad or torch.equal(layer.bias.grad, gradient.double().sum(0).bfloat16())


@pytest.mark.parametrize("executor", ["wrap", "mode", "compile"])
@pytest.mark.parametrize("make, setting", [
    (lambda folder: by_bitsandbytes(folder, load_in_8bit=True), "llm_int8_threshold=0.0"),
    (lambda folder: by_torchao("Int8DynamicActivationInt8WeightConfig", folder, granularity=("PerTensor",)), "PerRow"),
    (lambda folder: by_compressed_tensors("W8A8", folder, rows={"strategy": "tensor"}), 'strategy="token"'),
], ids=["outliers", "torchao", "compressed-tensors"])  # fmt: skip
def test_a_scheme_that_mixes_rows_is_refused_with_the_setting_that_works(make, setting, executor, tmp_path):
    model, ids = make(tmp_path), prompt(1)[None]
    with pytest.raises(UncoveredOpError, match=setting), set_batch_invariant_mode(executor == "mode"):
        {"wrap": bi_compile.wrap, "mode": lambda x: x, "compile": compiled}[executor](model)(ids, use_cache=False)


@pytest.mark.parametrize(
    "preset, weights, named", [("W4A16", {"num_bits": 3}, "3-bit"), ("W4A16", {"group_size": 16}, "groups of 16")]
)
def test_an_unknown_layout_is_refused_by_name_and_runs_decompressed(preset, weights, named, tmp_path):
    with pytest.raises(ValueError, match=f"{named}.*dequantize=True"):
        bi_compile.wrap(by_compressed_tensors(preset, tmp_path, weights))
    model = load(tmp_path, quantization_config=transformers.CompressedTensorsConfig(dequantize=True))
    assert bi_compile.verify(bi_compile.wrap(model, compile=False), (prompt(12).view(3, 4),)).ok


@pytest.mark.parametrize("name", ["bitsandbytes nf4", "torchao int8 rows", "compressed W8A8"])
def test_outside_our_executors_a_library_runs_as_before(name, tmp_path):
    model, ids = QUANTIZED[name](tmp_path), prompt(9)[None]
    want, ours = load(tmp_path)(ids).logits, bi_compile.wrap(model, compile=False)(ids).logits
    assert_same_bits(bi_compile.unwrap(model)(ids).logits, want)
    assert changed(ours, want)


@pytest.mark.parametrize("preset", ["W4A16", "W8A8"])
def test_a_model_that_has_been_decompressed_keeps_the_guarantee(preset, tmp_path, graphs):
    model, ids = by_compressed_tensors(preset, tmp_path), prompt(18).view(2, 9)
    model(ids)
    want = bi_compile.wrap(model, compile=False)(ids[1:]).logits
    assert_same_bits(bi_compile.wrap(model, compile=True)(ids).logits[1:], want)


def test_a_second_model_of_compressed_tensors_is_compiled_like_the_first(tmp_path, graphs):
    models, ids = (by_compressed_tensors("W4A16", tmp_path), load(tmp_path)), prompt(4)[None]
    assert_same_bits(*(compiled(each)(ids, use_cache=False).logits for each in models))


def test_compressed_tensors_can_compress_a_wrapped_layer_again_or_clear_it(tmp_path):
    model, x = by_compressed_tensors("W8A8", tmp_path), mixed(3, 256, dtype=torch.bfloat16)
    from compressed_tensors.compressors import compress_module, decompress_module

    layer = model.model.layers[0].mlp.up_proj
    decompress_module(layer)
    bi_compile.unwrap(bi_compile.wrap(layer))
    compress_module(layer)
    with set_batch_invariant_mode():
        got = layer(x)
    assert_same_bits(got, bi_compile.wrap(layer, compile=False)(x))
    bi_compile.unwrap(layer)
    decompress_module(layer, leave_decompressed=False)
    with set_batch_invariant_mode():
        assert_same_bits(layer(x), torch.nn.functional.linear(x, layer.weight))


def test_a_layer_of_compressed_tensors_follows_autocast(tmp_path):
    layer, x = by_compressed_tensors("W4A16", tmp_path).model.layers[0].mlp.up_proj, mixed(3, 256)
    want = bi_compile.wrap(layer, compile=False)(x.bfloat16())
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_same_bits(layer(x), want)


def test_a_dynamic_scale_for_a_whole_tensor_is_refused_outside_linear_layers_too(tmp_path):
    pytest.importorskip("torchao"), pytest.importorskip("compressed_tensors")
    program = """
import types, torch, torchao.quantization as ao
from compressed_tensors.modeling.kvcache import forward_quantize
from compressed_tensors.quantization import QuantizationArgs, QuantizationStatus
from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs
import bi_compile

x, layer = torch.ones(16, 16).bfloat16(), types.SimpleNamespace(quantization_status=QuantizationStatus.FROZEN)
rows = QuantizeTensorToFloat8Kwargs(granularity=ao.PerTensor())
weight = ao.Float8Tensor.from_hp(x, granularity=ao.PerTensor(), act_quant_kwargs=rows)
for call in lambda: x @ weight.t(), lambda: forward_quantize(layer, x, "k", QuantizationArgs(dynamic=True)):
    try:
        with bi_compile.set_batch_invariant_mode():
            call()
    except bi_compile.UncoveredOpError as error:
        print("whole batch" in str(error))
"""
    assert python(program, tmp_path) == ["True", "True"]


def test_fp8_experts_whose_halves_share_a_block_are_refused(tmp_path):
    model, ids = QUANTIZED["fp8 experts"](tmp_path), prompt(3)[None]
    model.model.layers[0].mlp.experts.block_size = 192, 128  # gate and up still have one row of scales each
    with pytest.raises(ValueError, match=r"128 features.*dequantize=True"), set_batch_invariant_mode():
        model(ids)


def test_fp8_experts_with_static_scales_are_refused_by_wrap(tmp_path):
    model = QUANTIZED["fp8 experts"](tmp_path)
    model.model.layers[0].mlp.experts.activation_scheme = "static"
    with pytest.raises(ValueError, match=r"static scales.*dequantize=True"):
        bi_compile.wrap(model)


@pytest.mark.parametrize("nested, is_saved", [(False, False), (True, False), (False, True)])
def test_wrap_takes_back_the_cpu_layout_of_bitsandbytes(nested, is_saved, tmp_path):
    model, ids = by_bitsandbytes(tmp_path, bnb_4bit_use_double_quant=nested).cpu(), prompt(9)[None].cpu()
    from bitsandbytes.functional import _convert_weight_packed_for_cpu

    want, layers = copy.deepcopy(model), [each for each in model.modules() if hasattr(each, "compute_dtype")]
    for layer in layers:
        layer.weight.data, _ = _convert_weight_packed_for_cpu(layer.weight.data, layer.weight.quant_state)
    if is_saved:
        model.state_dict()
    with pytest.raises(UncoveredOpError, match="restores it"), set_batch_invariant_mode():
        model(ids)
    got, want = (bi_compile.wrap(each, compile=False)(ids).logits.float() for each in (model, want))
    assert (got - want).norm() < 0.02 * want.norm()


@pytest.mark.parametrize("name", EACH_LIBRARY)
def test_a_wrapped_model_is_copied_and_saved_packed(name, tmp_path):
    model, ids = bi_compile.wrap(QUANTIZED[name](tmp_path), compile=False), prompt(9)[None]
    want, twin = model(ids).logits, copy.deepcopy(model)
    model.save_pretrained(tmp_path / "again", save_original_format=False)
    model.model.layers[0].input_layernorm.weight.zero_()
    assert_same_bits(twin(ids).logits, want)
    sizes = [(each / "model.safetensors").stat().st_size for each in (tmp_path, tmp_path / "again")]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("name", ["bitsandbytes nf4", "compressed W4A16", "torchao int4", "torchao plain int4"])
def test_a_decode_step_of_any_size_makes_no_copy_of_a_weight(name, compiles, tmp_path, monkeypatch):
    from bi_compile.kernels.quantized import gpu

    copies, decode = [], gpu.decode_into
    monkeypatch.setattr(gpu, "decode_into", lambda out, *rest, **named: copies.append(decode(out, *rest, **named)))
    layer, x = QUANTIZED[name](tmp_path).model.layers[0].self_attn.k_proj, mixed(1100, 1, 256, dtype=torch.bfloat16)
    got = bi_compile.wrap(layer, compile=compiles)(x)
    assert not copies
    assert_same_bits(got.transpose(0, 1), layer(x.transpose(0, 1)))
    assert copies


def test_fp8_experts_have_one_result_on_both_routes(tmp_path):
    model, ids = bi_compile.wrap(QUANTIZED["fp8 experts"](tmp_path), compile=False), prompt(18).view(2, 9)
    model.set_experts_implementation("grouped_mm")
    want = model(ids).logits
    model.set_experts_implementation("batched_mm")
    assert_same_bits(model(ids).logits, want)


@pytest.mark.parametrize("make", [QUANTIZED["bitsandbytes nf4"], QUANTIZED["compressed W4A16"], save_mxfp4])
def test_the_command_takes_a_quantized_folder(make, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.quantizers.quantizer_mxfp4.is_kernels_available", lambda: False)
    make(tmp_path)
    monkeypatch.setattr("bi_compile.command.checking.unwrap", (checked := []).append)
    found = json.loads(CliRunner().invoke(app, ["check", str(tmp_path), "--no-compile", "--json"]).stdout)
    assert found["ok"] and found["stock"]["axes"]
    assert any(not each.is_floating_point() and each.numel() > 999 for each in checked[0].parameters())


def test_a_library_may_be_imported_after_the_mode_has_begun(tmp_path):
    pytest.importorskip("torchao")
    program = """
import torch, bi_compile
with bi_compile.set_batch_invariant_mode():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_
    quantize_(layer := torch.nn.Linear(64, 8), Int8WeightOnlyConfig())
    print(type(layer(torch.ones(2, 64)).grad_fn.next_functions[0][0]).__name__)
"""
    assert python(program, tmp_path) == ["_LinearBackward"]
