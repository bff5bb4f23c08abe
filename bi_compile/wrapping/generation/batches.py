"""transformers' `generate_batch`, as one call of `generate`."""

import copy
import sys
import time
from typing import Any

import torch

from bi_compile.kernels.runtime.progress import counting
from bi_compile.wrapping.generation.loop import on_finish
from bi_compile.wrapping.hugging_face.support import refuse_continuous_batching
from bi_compile.wrapping.resuming import setting


def generate_batch(
    model: Any,
    inputs: list[list[int]],
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    record_timestamps: bool = False,
    progress_bar: bool = True,
    persistent_manager: bool = False,
    warmup: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """The arguments about transformers' own manager have no effect. `settings` are `generate`'s, with `seed`."""
    if record_timestamps or getattr(continuous_batching_config, "return_logprobs", False):
        raise ValueError("A wrapped model's generate_batch records no timestamps and no log-probabilities.")
    prompts, start = [torch.as_tensor(each, device="cpu") for each in inputs], time.perf_counter()
    if not prompts:
        return {}
    if not all(each.ndim == 1 and len(each) and not each.is_floating_point() for each in prompts):
        raise ValueError("generate_batch takes a list of prompts, each a list of at least one token.")
    ids, mask = (_left_padded(rows).to(model.device) for rows in (prompts, [*map(torch.ones_like, prompts)]))
    config, others = _configured(model, generation_config, settings)
    each, ends = config.num_return_sequences, torch.tensor([] if config.eos_token_id is None else config.eos_token_id)
    with counting("Generating", len(prompts) * each, progress_bar) as count, setting(on_finish, count):
        answers = model.generate(ids, config, attention_mask=mask, **others)
    library, results = sys.modules["transformers.generation.continuous_batching.requests"], {}
    for row, answer in enumerate(answers[:, ids.shape[1] :].cpu()):
        name = f"req_{row // each}" + (f"__child#{row % each}" if row % each < each - 1 else "")
        stops = torch.isin(answer, ends.long()).nonzero()
        tokens = answer[: stops[0, 0] + 1 if len(stops) else None].tolist()
        times = {"created_time": start, "lifespan": (start, time.perf_counter())}
        status = library.RequestStatus.FINISHED
        results[name] = library.GenerationOutput(name, prompts[row // each].tolist(), tokens, status=status, **times)
    return results


def _left_padded(rows: list[torch.Tensor]) -> torch.Tensor:
    return torch.nn.utils.rnn.pad_sequence([each.long() for each in rows], batch_first=True, padding_side="left")


def _configured(model: Any, config: Any, settings: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """And the settings that are no part of a configuration."""
    if settings.get("cache_implementation") == "paged":  # it comes from `generate`, with its padding as tokens
        refuse_continuous_batching()
    config = copy.deepcopy(config or model.generation_config)
    others = config.update(**settings | {"cache_implementation": None, "return_dict_in_generate": False})
    has_max_length = config.max_length or model.generation_config.max_length
    config = model._prepare_generation_config(config)[0]
    if config.stop_strings or config.max_time or "stopping_criteria" in others:
        raise ValueError("generate_batch stops at eos_token_id or max_new_tokens alone. Call generate for other stops.")
    if config.max_new_tokens is None and has_max_length:
        raise ValueError("generate_batch needs max_new_tokens, since max_length would count from the longest prompt.")
    config.max_new_tokens, config.max_length = config.max_new_tokens or config.max_length, None
    return config, others
