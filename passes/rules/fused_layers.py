"""The fast paths of nn.MultiheadAttention and nn.TransformerEncoderLayer, with the bits of their slow paths."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from bi_compile.kernels.runtime.checks import require, shaped, typed
from bi_compile.kernels.runtime.library import accumulator_type
from bi_compile.kernels.runtime.private.core import has_kernel
from bi_compile.passes.registry import rewrites
from bi_compile.passes.rules.attention import scaled_dot_product_attention
from bi_compile.passes.rules.products import linear, matmul

aten = torch.ops.aten
KEY_PADDING = 1  # the `mask_type` of a mask [batch, keys]


@rewrites(aten._native_multi_head_attention.default)
def multi_head_attention(
    query: Tensor, key: Tensor, value: Tensor, embed_dim: int, heads: int,
    qkv_weight: Tensor, qkv_bias: Tensor, out_weight: Tensor, out_bias: Tensor,
    mask: Tensor | None = None, need_weights: bool = True, average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    require(query.ndim == 3, "a query of 3 dimensions")
    for name, x in (("query", query), ("key", key), ("value", value)):
        shaped(name, x, *query.shape[:2], embed_dim)
    parts = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    q, k, v = (linear(*part).unflatten(2, (heads, -1)).transpose(1, 2) for part in parts)
    if mask is not None:
        mask = mask[:, None, None] if mask_type == KEY_PADDING else mask
        mask = torch.where(mask, -math.inf, 0.0).to(q.dtype) if mask.dtype == torch.bool else mask
    if need_weights:
        scores = matmul(q * math.sqrt(1 / q.shape[-1]), k.mT)
        weights = (scores if mask is None else scores + mask).softmax(-1)
        attended, weights = matmul(weights, v), weights.mean(1) if average_attn_weights else weights
    else:
        attended, weights = scaled_dot_product_attention(q, k, v, mask), q.new_empty(0)
    return linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias), weights


@rewrites(aten._transformer_encoder_layer_fwd.default)
def encoder_layer(
    x: Tensor, embed_dim: int, heads: int, qkv_weight: Tensor, qkv_bias: Tensor, out_weight: Tensor, out_bias: Tensor,
    use_gelu: bool, norm_first: bool, eps: float, norm_weight_1: Tensor, norm_bias_1: Tensor, norm_weight_2: Tensor,
    norm_bias_2: Tensor, up_weight: Tensor, up_bias: Tensor, down_weight: Tensor, down_bias: Tensor,
    mask: Tensor | None = None, mask_type: int | None = None,
) -> Tensor:  # fmt: skip
    def attend(x: Tensor) -> Tensor:
        projections = (qkv_weight, qkv_bias, out_weight, out_bias)
        return multi_head_attention(x, x, x, embed_dim, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = linear(x, up_weight, up_bias)
        return linear(functional.gelu(hidden) if use_gelu else hidden.relu(), down_weight, down_bias)

    for block, *affine in ((attend, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2)):
        for each in affine:
            typed("a norm's weight and bias", each, (x.dtype, accumulator_type(x.dtype)))
        if norm_first:
            x = x + block(aten.native_layer_norm(x, [embed_dim], *affine, eps)[0])
        else:
            x = aten.native_layer_norm(x + block(x), [embed_dim], *affine, eps)[0]
    return x


# Without a fake, which torch 2.11 lacks, Dynamo cannot trace the layer under dynamic shapes.
if not has_kernel("aten::_transformer_encoder_layer_fwd", "Meta"):
    torch.library.register_fake(aten._transformer_encoder_layer_fwd.default, lambda x, *_: x.new_empty(x.shape))
