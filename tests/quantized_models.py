"""Tiny models that the real libraries have quantized, saved and loaded again."""

import contextlib
import functools
import importlib
import json

import pytest
import safetensors.torch
import torch
import transformers
from support import DEVICE
from tiny_models import GROUPED

import bi_compile

SIZES = GROUPED | {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "attention_bias": True}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
OSS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 96, "sliding_window": 20}


def dense(kind="llama", dtype=torch.bfloat16, **changes):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **SIZES | changes), dtype=dtype
    )
    for name, each in model.named_parameters():
        if name.endswith("bias") or "router" in name or name.endswith("gate.weight"):
            each.data.normal_(std=0.1)
    return model


def load(folder, **settings):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=DEVICE, **settings)


def while_loading(config, folder, kind="llama", **changes):
    dense(kind, **changes).save_pretrained(folder / "dense")
    load(folder / "dense", quantization_config=config).save_pretrained(folder)
    return load(folder)


def by_bitsandbytes(folder, sizes=(), **settings):
    pytest.importorskip("bitsandbytes")
    if "load_in_8bit" not in settings:
        settings = {"load_in_4bit": True, "bnb_4bit_compute_dtype": torch.bfloat16} | settings
    return while_loading(transformers.BitsAndBytesConfig(**settings), folder, **dict(sizes))


def by_torchao(name, folder, **settings):
    """`granularity` is the name of one."""
    library = pytest.importorskip("torchao.quantization")
    if DEVICE == "cpu" and name.startswith(("Int4", "Float8Dynamic")):
        pytest.skip("torchao has this on a GPU only")
    if "granularity" in settings:
        kind, *sizes = settings["granularity"]
        settings["granularity"] = getattr(library, kind)(*sizes)
    config = getattr(library, name)(**settings)
    if hasattr(config, "set_inductor_config"):
        config.set_inductor_config = False  # which would allow TF32 in all later tests
    return while_loading(transformers.TorchAoConfig(config), folder)


def in_plain_int4(folder):
    """torchao loads its default packing alone, but takes the two functions that make it from MSLK, which PyPI lacks."""

    def quantize(weight, group):
        groups = weight.float().unflatten(1, (-1, group))
        steps = (groups.amax(2) - groups.amin(2)) / 15
        shifts = groups.amin(2) + 8 * steps
        codes = ((groups - shifts[..., None]) / steps[..., None]).round().flatten(1)
        return codes.to(torch.int8), steps.T.contiguous(), shifts.T.contiguous()

    home = pytest.importorskip("torchao.quantization.quantize_.workflows.int4.int4_tensor")
    config = importlib.import_module("torchao.quantization").Int4WeightOnlyConfig(set_inductor_config=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(home, "int4_row_quantize_zp", quantize)
        patch.setattr(home, "pack_int4", lambda codes: codes[:, ::2] & 15 | codes[:, 1::2] << 4)
        return while_loading(transformers.TorchAoConfig(config), folder)


def by_compressed_tensors(preset, folder, weights=(), rows=(), **loading):
    """Each scale is that of its weights' extremes, as the library's own functions work it out."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor, quantization

    model, scheme = dense(), quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=dict(weights))
    scheme.input_activations = scheme.input_activations and scheme.input_activations.model_copy(update=dict(rows))
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in (each for each in model.modules() if hasattr(each, "weight_scale")):
        blocks = layer.weight_scale.view(len(layer.weight_scale), -1).shape
        weight = layer.weight.detach().view(blocks[0], -1, blocks[1], layer.in_features // blocks[1])
        extremes = weight.amin((1, 3)), weight.amax((1, 3))
        scales, zeros = importlib.import_module("compressed_tensors.quantization.utils").calculate_qparams(
            *extremes, scheme.weights
        )
        for name, values in ("weight_scale", scales), ("weight_zero_point", zeros), ("input_scale", torch.tensor(0.03)):
            if (own := getattr(layer, name, None)) is not None:
                own.data.copy_(values.reshape(own.shape))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return load(folder, **loading)


@contextlib.contextmanager
def as_if_on_a_gpu(quantizer):
    """Without one, transformers would decode fp8 weights as it loads them."""
    with pytest.MonkeyPatch.context() as patch:
        if DEVICE == "cpu":
            patch.setattr(quantizer, "validate_environment", lambda *_, **__: None)
        yield


def save_changed(model, folder, settings, change):
    """`change` is given each tensor's name and value, and returns those that take its place, if any."""
    model.save_pretrained(folder)
    tensors, config = (
        safetensors.torch.load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    changed = {name: x for each in tensors.items() for name, x in (change(*each) or dict([each])).items()}
    safetensors.torch.save_file(changed, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def in_fp8_blocks(folder, kind="llama", **changes):
    """With a matrix and its scales for each expert, as Qwen3's are published. transformers 5.17 cannot save that."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    config = transformers.FineGrainedFP8Config()
    quantize = Fp8Quantize(FineGrainedFP8HfQuantizer(config))._quantize_one
    save_changed(
        dense(kind, **changes), folder, config.to_dict(), lambda name, x: "_proj.weight" in name and quantize(name, x)
    )
    with as_if_on_a_gpu(FineGrainedFP8HfQuantizer):
        return load(folder)


def save_mxfp4(folder):
    """transformers cannot quantize to this without its Hub kernel, so the codes are drawn."""

    def drawn(name, x):
        shape = len(x), x.shape[2], x.shape[1] // 32
        blocks, scales = torch.randint(256, (*shape, 16)), torch.randint(118, 122, shape)
        return {f"{name}_blocks": blocks.to(torch.uint8), f"{name}_scales": scales.to(torch.uint8)}

    model = dense("gpt_oss", **OSS, layer_types=["sliding_attention", "full_attention"])
    save_changed(model, folder, {"quant_method": "mxfp4"}, lambda name, x: name.endswith("_proj") and drawn(name, x))


def in_mxfp4(folder):
    save_mxfp4(folder)
    with bi_compile.set_batch_invariant_mode():
        return load(folder)


partial = functools.partial
QUANTIZED = {
    "bitsandbytes nf4": partial(by_bitsandbytes, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True),
    "bitsandbytes fp4 in float32": partial(by_bitsandbytes, bnb_4bit_compute_dtype=torch.float32),
    "bitsandbytes in bfloat16 storage": partial(by_bitsandbytes, bnb_4bit_quant_storage=torch.bfloat16),
    "bitsandbytes blocks across rows": partial(
        by_bitsandbytes, sizes={"intermediate_size": 352}, bnb_4bit_use_double_quant=True
    ),
    "bitsandbytes odd rows": partial(by_bitsandbytes, sizes={"intermediate_size": 331}),
    "bitsandbytes int8": partial(by_bitsandbytes, load_in_8bit=True, llm_int8_threshold=0.0),
    "torchao int8 weights": partial(by_torchao, "Int8WeightOnlyConfig"),
    "torchao int8 groups": partial(by_torchao, "Int8WeightOnlyConfig", granularity=("PerGroup", 64)),
    "torchao int8 rows": partial(by_torchao, "Int8DynamicActivationInt8WeightConfig"),
    "torchao int4": partial(by_torchao, "Int4WeightOnlyConfig", int4_packing_format="tile_packed_to_4d"),
    "torchao plain int4": in_plain_int4,
    "torchao intx": partial(by_torchao, "IntxWeightOnlyConfig", weight_dtype=torch.int4, granularity=("PerGroup", 32)),
    "torchao fp8 weights": partial(by_torchao, "Float8WeightOnlyConfig"),
    "torchao fp8 rows": partial(by_torchao, "Float8DynamicActivationFloat8WeightConfig", granularity=("PerRow",)),
    **{
        f"compressed {preset}": partial(by_compressed_tensors, preset)
        for preset in ("W4A16", "W4A16_ASYM", "W8A16", "W4A8", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK")
    },
    "compressed asymmetric rows": partial(by_compressed_tensors, "W8A8", rows={"symmetric": False}),
    "fp8 blocks": in_fp8_blocks,
    "fp8 experts": partial(in_fp8_blocks, kind="qwen3_moe", **EXPERTS),
    "mxfp4 experts": in_mxfp4,
}
