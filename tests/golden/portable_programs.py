"""Whole models whose portable results have one hash everywhere. Each takes a dtype, a device and an executor."""

import functools
import warnings

import torch
import transformers
from golden.programs import values, with_gradients

import bi_compile

PORTABLE = {"portable": True}
TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 99}
MODELS = {
    "llama": (transformers.AutoModelForCausalLM, TEXT | {"num_key_value_heads": 1, "eos_token_id": None}),
    "bert": (transformers.AutoModelForSequenceClassification, TEXT | {"num_labels": 30}),
    "resnet": (
        transformers.AutoModelForImageClassification,
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "num_labels": 30},
    ),
}


def build(kind, dtype, device):
    """In the mode, where RoPE's frequencies are portable too. The weights that were drawn are replaced."""
    auto, config = MODELS[kind]
    with bi_compile.set_batch_invariant_mode(portable=True, uncovered="warn"), warnings.catch_warnings():
        warnings.simplefilter("ignore", bi_compile.InvarianceWarning)
        with torch.device(device):
            model = auto.from_config(transformers.AutoConfig.for_model(kind, **config), dtype=dtype).eval()
    for name, weight in model.named_parameters():
        is_gain = weight.ndim == 1 and name.endswith("weight")
        weight.data = (values(*weight.shape, dtype=torch.float32, device=device) / 16 + is_gain).to(dtype)
    return model


@torch.enable_grad()
def logits_and_gradients(kind, dtype, device, compile=False):
    """A graph may add the gradients of a tensor in another order, so only eager ones are hashed."""
    model, ids = build(kind, dtype, device), torch.arange(80, device=device).view(2, 40)
    inputs = {"input_ids": ids, "attention_mask": (ids >= 7).long()} | ({"use_cache": False} if kind == "llama" else {})
    inputs = {"pixel_values": values(2, 3, 40, 40, dtype=dtype, device=device)} if kind == "resnet" else inputs
    if compile:
        with torch.no_grad():
            run = torch.compile(model, backend="batch_invariant", fullgraph=True, options=PORTABLE)
            return {"logits": run(**inputs).logits.flatten(0, -2)[7 * (kind == "llama") :]}
    with bi_compile.set_batch_invariant_mode(portable=True):
        logits = model(**inputs).logits.flatten(0, -2)[7 * (kind == "llama") :]
        return {"logits": logits, "gradients": with_gradients([logits], [*model.parameters()])}


def sampled_tokens(dtype, device, compile=False):
    model = bi_compile.wrap(build("llama", dtype, device), compile=compile, options=PORTABLE)
    settings = {"do_sample": True, "top_p": 0.9, "seed": 5, "return_dict_in_generate": True, "output_logits": True}
    answer = model.generate(torch.arange(3, 12, device=device)[None], max_new_tokens=200, **settings)
    assert answer.sequences.shape == (1, 209) and len(answer.sequences.unique()) > 20
    return {"tokens": answer.sequences, "logits": answer.logits}


PROGRAMS = {kind: functools.partial(logits_and_gradients, kind) for kind in MODELS} | {"sampled tokens": sampled_tokens}
