"""The programs whose results are hashed. Each takes a dtype and a device, and returns named results."""

import functools
import math

import torch
import torch.nn.functional as F
import transformers
from cases import FAMILIES, WITHOUT_BACKWARD
from support import compiled

from bi_compile.kernels.attention.op import attention, attention_backward, attention_for_training
from bi_compile.kernels.conv.op import convolution
from bi_compile.kernels.matmul.anchored_op import anchored_matmul
from bi_compile.kernels.matmul.op import matmul, sibling_matmul
from bi_compile.kernels.matmul.routed_op import gather_matmul, grouped_matmul, ragged_matmul
from bi_compile.kernels.quantized.op import quantized_matmul
from bi_compile.kernels.reduce.op import exact_scatter_sum, exact_sum
from bi_compile.kernels.sampling.op import draw
from bi_compile.kernels.scan.op import scan, substitute
from bi_compile.sampling import settings_for


def values(*shape, dtype, device):
    """Between -4 and 4, of mixed magnitude. They come from integers alone, so that they are the same everywhere."""
    places = torch.arange(math.prod(shape)).view(shape) + sum(shape)
    return ((places * places * 7919 % 1000003 - 500001).double() / 2 ** (17 + places % 5)).to(device, dtype)


def product_kernels(dtype, device):
    make = functools.partial(values, dtype=dtype, device=device)
    weight, experts, ends = make(272, 704).T, make(3, 72, 160).mT, torch.tensor([5, 5, 140], device=device)
    causal, image = make(2, 40, 150).triu(3), make(2, 1, 9, 9, 24)
    window = [1, 9, 9], [1] * 3, [0, 1, 1], [1] * 3, [1] * 3, False
    return {
        **{f"{rows} rows": matmul(make(rows, 704), weight, make(272), dtype, False) for rows in (1, 100, 8192)},
        "batched": matmul(make(3, 33, 701), make(3, 701, 50), make(33, 1), dtype, False),
        "siblings": sibling_matmul(make(3, 704), [weight, weight[:, :64]], [], False, False),
        "grouped": grouped_matmul(make(150, 160), experts, ends, False),
        "gathered": gather_matmul(make(3, 160), experts, ends % 3, False),
        "ragged": ragged_matmul(make(150, 40).T, make(150, 72), ends, False),
        "anchored": anchored_matmul(causal, make(2, 150, 24), None, dtype, False),
        "convolution": convolution(image, make(8, 1, 3, 3, 24), make(8), *window),
        "grouped convolution": convolution(image, make(6, 1, 3, 3, 8), None, *window),
        "depthwise convolution": convolution(image, make(24, 1, 3, 3, 1), None, *window),
    }


def quantized_kernels(dtype, device):
    """float64 has none, and stands for the products in 8 bits."""
    make = functools.partial(values, dtype=torch.float32, device=device)
    codes, scales, WHOLE = (make(136, 384) * 4099).int().to(torch.uint8), make(136, 6).abs() / 99, 2**30
    floats, line = (make(136, 384) * 99).to(torch.float8_e4m3fn), scales[:, :1]
    nested = codes[:, :6], None, make(256), make(4) / 9, scales[0, 0]

    def product(x, x_scales, weight, *form):
        layer, out = (
            [*weight, *[None] * (6 - len(weight)), make(len(weight[0]))],
            torch.bfloat16 if x.itemsize == 1 else dtype,
        )
        return quantized_matmul(x, x_scales, None, "", layer, *form, out, False, False)

    if dtype == torch.float64:
        return {
            "int8": product(codes.view(torch.int8), line, [codes.view(torch.int8), line], "int8", 1, WHOLE),
            "fp8": product(floats, line, [floats, line], "e4m3", 1, WHOLE),
            "fp8 in blocks": product(floats, scales[:, :3], [floats, scales[:2, :3]], "e4m3", 128, 128),
        }
    x, halves = make(5, 384).to(dtype), codes[:, :192].contiguous()
    return {
        **{code: product(x, None, [halves, scales], code, 1, 64) for code in ("fp4", "e2m1", "uint4")},
        "nf4": product(x, None, [halves, *nested], "nf4", 1, 64),
        "long rows": product(make(5, 3072).to(dtype), None, [codes.view(34, -1), scales.view(34, -1)], "nf4", 1, 128),
        "tiled4": product(x, None, [halves, scales, make(136, 6)], "tiled4", 1, 64),
        "int8": product(x, None, [codes, scales, codes[:, :6].to(torch.int8)], "int8", 1, 64),
        "fp8": product(x, None, [floats, line], "e4m3", 1, WHOLE),
    }


def attention_kernels(dtype, device):
    make = functools.partial(values, dtype=dtype, device=device)
    mask = torch.ones(40, 700, dtype=torch.bool, device=device).tril(660).triu(9)[None, None]
    q, k, v = make(1, 4, 40, 64) / 8, make(1, 2, 700, 64), make(1, 700, 2, 64).transpose(1, 2)
    seeds = torch.arange(160, device=device, dtype=torch.int32).view(1, 40, 4)
    masked = q, k, v, mask, None, False, None
    out, statistics = attention_for_training(*masked, seeds, 0.25)
    upstream = make(1, 4, 40, 64), statistics.mT, make(1, 4, 40).to(statistics.dtype)
    long = make(3, 16, 512, 64)
    return {
        "masked": attention(*masked),
        "decode": attention(q[:, :, :1], k, v, make(1, 1, 1, 700), None, False, None),
        "long and causal": attention(long / 8, long[:, :4], long[:, 4:8], None, None, True, None),
        "dropout": out,
        "gradients": attention_backward(*masked, seeds.mT, 0.25, *upstream, False),
    }


def other_kernels(dtype, device):
    make = functools.partial(values, dtype=dtype, device=device)
    wide, logits = make(9, 3000).to(torch.promote_types(dtype, torch.float32)), make(4, 5000)
    places, lower = torch.arange(3000, device=device) % 7, wide[:, :81].reshape(9, 9, 9) + 5
    return {
        "sum": exact_sum(wide, [1], True, "any"),
        "scatter sum": exact_scatter_sum(wide[0], places, wide[0, :7]),
        "cumsum": scan(make(3, 500), 1, "cumsum"),
        "cumprod": scan(make(30, 5), 1, "cumprod"),
        "substitution": substitute(wide[:, :45].reshape(9, 9, 5), lower, False),
        "draw": draw(logits, *settings_for(logits, [1, 2, 3, 4], 5, [0, 50, 0, 9], 0.8, [1, 1, 0.9, 0.5])),
    }


def with_gradients(results, inputs):
    """Each result's gradient is a fixed pattern."""
    live = [x for x in results if x.requires_grad]
    upstream = [values(*x.shape, dtype=x.dtype, device=x.device) for x in live]
    return torch.autograd.grad(live, inputs, upstream, materialize_grads=True)


@torch.enable_grad()
def operators(cases, dtype, device):
    """Each case gets its own copy of the inputs, and so its own gradients."""
    inputs = {
        name: [
            values(*shape, dtype=dtype, device=device).requires_grad_(name not in WITHOUT_BACKWARD)
            for shape in [(3, 6, 40), (40, 40)]
        ]
        for name in cases
    }
    results = compiled(lambda inputs: {name: cases[name](*inputs[name]) for name in cases}, dynamic=False)(inputs)
    trained = [name for name in cases if name not in WITHOUT_BACKWARD]
    gradients = with_gradients(results.values(), [x for name in trained for x in inputs[name]])
    return results | {f"{name}, backward": gradients[2 * place :][:2] for place, name in enumerate(trained)}


FUNCTIONS = (
    torch.exp,
    torch.log,
    torch.tanh,
    torch.sigmoid,
    torch.erf,
    torch.sin,
    torch.rsqrt,
    F.gelu,
    F.silu,
    F.softplus,
)
POINTWISE = {each.__name__: lambda x, w, each=each: each(x * w[0] + w[1]) for each in FUNCTIONS}
POINTWISE |= {"power": lambda x, w: x.abs() ** w[0] / 3, "extremes": lambda x, w: x.max(1).values.clamp(max=w[0])}
TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 99}
MODELS = {
    "llama": TEXT | {"num_key_value_heads": 1, "use_cache": False},
    "bert": TEXT | {"attn_implementation": "eager"},
    "resnet": {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]},
}


@torch.enable_grad()
def model(kind, dtype, device):
    network = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **MODELS[kind]), dtype=dtype)
    for tensor in (*network.parameters(), *(x for name, x in network.named_buffers() if "inv_freq" in name)):
        tensor.data = values(*tensor.shape, dtype=tensor.dtype, device="cpu") / 8
    ids = torch.arange(80, device=device).view(2, 40)
    inputs = {"input_ids": ids, "attention_mask": (ids >= 7).long()}
    inputs = {"pixel_values": values(2, 3, 20, 20, dtype=dtype, device=device)} if kind == "resnet" else inputs
    result = compiled(network.to(device).eval(), dynamic=False)(**inputs).last_hidden_state
    return {"forward": result, "backward": with_gradients([result], list(network.parameters()))}


KERNELS = {
    each.__name__.replace("_", " "): each
    for each in (product_kernels, quantized_kernels, attention_kernels, other_kernels)
}
COMPILED = {name: functools.partial(operators, cases) for name, cases in (FAMILIES | {"pointwise": POINTWISE}).items()}
COMPILED |= {kind: functools.partial(model, kind) for kind in MODELS}
