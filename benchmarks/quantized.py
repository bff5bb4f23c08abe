"""Quantized models beside the same model in bfloat16, and beside their library's own kernels."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn

import bi_compile
from benchmarks import models
from benchmarks.generation import PROMPT, STEPS
from benchmarks.timing import Row, Step, captured, microseconds, rest, wall_microseconds
from benchmarks.turns import Job, Measure, in_turn
from benchmarks.workloads import BACKENDS, use_caches
from bi_compile.quantization.bitsandbytes import scales_of
from bi_compile.quantization.models import plain_parts

BATCHES, PREFILL, KV = (1, 16), (8, 512), 1024
ANSWERS = 16, STEPS


def _nf4(layer: Any) -> nn.Module:
    from bitsandbytes.nn import Linear4bit, Params4bit

    own = Linear4bit(layer.in_features, layer.out_features, False, torch.bfloat16, quant_type="nf4", device="meta")
    own.weight = Params4bit(layer.weight.data, quant_type="nf4", module=own).to(layer.weight.device)
    return own


def _by_torchao(config: str, layer: Any, **settings: Any) -> nn.Module:
    from torchao import quantization

    settings |= {"granularity": quantization.PerRow()} if config.startswith("Float8Dynamic") else {}
    quantization.quantize_(layer, getattr(quantization, config)(set_inductor_config=False, **settings))
    return layer


def _by_compressed_tensors(preset: str, layer: Any) -> nn.Module:
    from compressed_tensors import quantization
    from compressed_tensors.compressors import compress_module

    quantization.initialize_module_for_quantization(layer, quantization.preset_name_to_scheme(preset, ["Linear"]))
    layer.weight_scale.data.fill_(layer.weight.std() / 2)
    compress_module(layer)
    return layer.to(layer.weight_scale.device)


def _fp8_blocks(layer: Any) -> nn.Module:
    from transformers.integrations.finegrained_fp8 import FP8Linear, Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    quantize = Fp8Quantize(FineGrainedFP8HfQuantizer(transformers.FineGrainedFP8Config()))
    with torch.device("meta"):
        own = FP8Linear(layer.in_features, layer.out_features, (128, 128))
    tensors = quantize.convert({"own.weight": [layer.weight]})
    own.load_state_dict({name.removeprefix("own."): x for name, x in tensors.items()}, assign=True)
    return own


# The library, how it quantizes a layer, and whether it has a kernel of its own.
FORMATS: dict[str, tuple[str, Callable[[Any], nn.Module], bool]] = {
    "bfloat16": ("torch", lambda layer: layer, False),
    "NF4, bitsandbytes": ("bitsandbytes", _nf4, True),
    "W4A16, compressed-tensors": ("compressed_tensors", functools.partial(_by_compressed_tensors, "W4A16"), False),
    "int4, torchao": (
        "torchao",
        functools.partial(_by_torchao, "Int4WeightOnlyConfig", int4_packing_format="tile_packed_to_4d"),
        True,
    ),
    "fp8 by rows, torchao": (
        "torchao",
        functools.partial(_by_torchao, "Float8DynamicActivationFloat8WeightConfig"),
        True,
    ),
    "fp8 by blocks, transformers": ("transformers", _fp8_blocks, False),
}


def build(name: str, form: str, **changes: Any) -> Any:
    """One layer at a time, so that the model is never whole in bfloat16. The embeddings stay as they are."""
    model = models.build(name, torch.bfloat16, "meta", **changes)
    rotary = model.model.rotary_emb
    for path, part in [*model.named_modules()]:
        if not [*part.children()] and part is not rotary:
            for each in part.to_empty(device="cuda").parameters():
                each.detach().normal_(std=0.02) if each.ndim > 1 else each.detach().fill_(1)
            if isinstance(part, nn.Linear) and path.endswith("_proj"):
                model.set_submodule(path, FORMATS[form][1](part))
    with torch.device("cuda"):
        model.model.rotary_emb = type(rotary)(model.config)
    return model.eval()


def _generation(form: str) -> Measure:
    """At the real depth. A token's time is what it adds to a call, and so leaves the prompt out.

    The peak is that of prompts of one token, over the model's own tensors and a cache of just the needed length.
    """
    use_caches("quantized", form)
    model = bi_compile.wrap(build("llama-8b", form), compile=True)
    parts = [x for each in model.parameters() for x in plain_parts(each)]
    weights = sum(x.nbytes for x in (*parts, *(x for each in model.modules() for x in scales_of(each))))
    cache = 4 * model.config.num_hidden_layers * model.config.num_key_value_heads * model.config.head_dim * STEPS

    def generate(batch: int, length: int, steps: int) -> None:
        ids, lengths = models.tokens(model, batch, length), {"min_new_tokens": steps, "max_new_tokens": steps}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths)

    def peak(batch: int) -> float:
        generate(batch, 1, ANSWERS[0])
        torch.cuda.reset_peak_memory_stats()
        generate(batch, 1, STEPS)
        return torch.cuda.max_memory_allocated() / (weights + batch * cache)

    peaks = {f"peak, batch {batch}": peak(batch) for batch in BATCHES}
    calls = {batch: [functools.partial(generate, batch, PROMPT, each) for each in ANSWERS] for batch in BATCHES}
    for short_call, _ in calls.values():
        short_call()

    def token(batch: int) -> float:
        """The calls do not take turns, since one with a cache of another size captures its graphs again."""
        short, long = (wall_microseconds([call], rounds=3)[0] for call in calls[batch])
        return (long - short) / (ANSWERS[1] - ANSWERS[0])

    return lambda: [{f"token, batch {batch}, µs": token(batch) for batch in BATCHES} | peaks]


def _steps(form: str, backend: str) -> Measure:
    """Of four layers and a small vocabulary, each as one graph."""
    use_caches("quantized", form, backend)
    model, is_ours = build("llama", form, vocab_size=1024), backend == BACKENDS["ours"]
    if is_ours:
        bi_compile.unwrap(bi_compile.wrap(model))  # its layers came from no loader, whose hook would prepare them
    run = torch.compile(model, backend=backend, dynamic=False)
    steps = {f"step, batch {batch}": models.decode(model, run, batch, KV) for batch in BATCHES}
    steps |= {"prefill": models.prefill(model, run, *PREFILL)} if is_ours else {}
    steps = {f"{'' if is_ours else 'library '}{name}, µs": captured(step) for name, step in steps.items()}

    def rested(step: Step) -> float:
        rest()
        return microseconds([step], rounds=40)[0]

    return lambda: [{name: rested(step) for name, step in steps.items()}]


def measure() -> list[Row]:
    """Each job has a process of its own. All are compiled side by side, and need 80 GB."""
    forms = [form for form, (library, *_) in FORMATS.items() if importlib.util.find_spec(library)]
    jobs: dict[tuple[str, str], Job] = {(form, "generate"): functools.partial(_generation, form) for form in forms}
    for form in forms:
        backends = BACKENDS.values() if FORMATS[form][2] else [BACKENDS["ours"]]
        jobs |= {(form, backend): functools.partial(_steps, form, backend) for backend in backends}
    rows: dict[str, Row] = {form: {"workload": form} for form in forms}
    for (form, name), (row,) in in_turn(jobs, len(jobs)):
        print(f"timed: {form}, {name}: {row}", file=sys.stderr, flush=True)
        rows[form] |= row
    return [*rows.values()]
