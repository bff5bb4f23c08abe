"""Tiny models whose recurrences work in chunks."""

import pytest
import torch
import transformers
from tiny_models import TEXT, build

SMALL = TEXT | {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
HYBRID = SMALL | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
DELTA = HYBRID | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
DELTA |= {"linear_num_value_heads": 4}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32}
EXPERTS |= {"shared_expert_intermediate_size": 32}
STATES = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
MODELS = {
    "mamba2": TEXT | {"hidden_size": 32, "state_size": 8, "num_heads": 4, "head_dim": 16, "n_groups": 2}
    | {"chunk_size": 16, "time_step_limit": (0.01, 100.0)},
    "qwen3_5_text": DELTA,
    "bamba": SMALL | STATES | {"num_hidden_layers": 2, "attn_layer_indices": [1]},
    "falcon_h1": SMALL | STATES | {"mamba_d_ssm": 64},
    "granitemoehybrid": HYBRID | STATES | {"num_local_experts": 2, "shared_intermediate_size": 32},
    "nemotron_h": SMALL | {"layers_block_type": ["mamba", "attention"], "num_hidden_layers": 2, "head_dim": 16}
    | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 1, "chunk_size": 16},
    "zamba2": SMALL | {"layers_block_type": ["mamba", "hybrid"], "num_hidden_layers": 2, "n_mamba_heads": 4}
    | {"mamba_d_state": 8, "chunk_size": 16},
    "olmo_hybrid": DELTA,
    "qwen3_5_moe_text": DELTA | EXPERTS,
    "qwen3_next": DELTA | EXPERTS,
    "qwen4_text": DELTA,
    "qwen4_moe_text": DELTA | EXPERTS,
    "kimi_linear": HYBRID | {"linear_head_dim": 8, "linear_num_heads": 2, "mlp_layer_types": ["dense"] * 2},
}  # fmt: skip


def lasting(kind, dtype=torch.float32):
    """Its state decays slowly and counts for much, as a trained model's does."""
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks it")
    model = build(kind, dtype, **MODELS[kind], initializer_range=0.2)
    for name, parameter in model.named_parameters():
        if name.endswith(("A_log", "dt_bias", "conv1d.bias")):
            parameter.uniform_(-3, 0)
    return model
