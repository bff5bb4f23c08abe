"""A switch before the methods of lm-evaluation-harness that compute around a model. It acts only on a wrapped one."""

import functools
import types
from collections.abc import Callable
from typing import Any

from torch import nn
from wrapt import register_post_import_hook

from bi_compile.errors import warn_once
from bi_compile.wrapping import harness_generation
from bi_compile.wrapping.compiler import AROUND_THE_MODEL, Compiler

MOST_LOGITS = 2**28  # of a batch on a CPU. The harness holds three such tensors at once
MOST_PROMPTS = 8  # of a batch on a CPU, where more gain little


def install() -> None:
    """Now, or when the harness is imported."""
    register_post_import_hook(_switch_the_model, "lm_eval.models.huggingface")
    register_post_import_hook(_switch_the_cache, "lm_eval.api.model")


def _compiler_for(lm: Any) -> Compiler | None:
    from bi_compile.wrapping import compiler_of  # which imports this module

    model = getattr(lm, "model", None)
    return next(filter(None, map(compiler_of, model.modules() if isinstance(model, nn.Module) else ())), None)


def _in_the_executor(stock: Callable[..., Any], lm: Any, *args: Any, **kwargs: Any) -> Any:
    """On a GPU, the order of a stock `log_softmax` follows the address of each row."""
    compiler: Any = _compiler_for(lm)
    return compiler.run_eagerly(stock, (lm, *args), kwargs, **AROUND_THE_MODEL)


def _batch_size(stock: Callable[..., int], lm: Any, requests: Any = None, pos: int = 0) -> int:
    """For `auto`. The harness waits for an error about memory, where a CPU's process is killed instead."""
    if lm.device.type != "cpu":
        return _in_the_executor(stock, lm, requests, pos)
    if harness_generation.batch.get() is not None:
        return min(MOST_PROMPTS, lm.max_batch_size)
    longest = min(sum(map(len, requests[pos][1:])), lm.max_length) if requests else lm.max_length
    return max(min(MOST_LOGITS // (longest * lm.vocab_size), lm.max_batch_size), 1)


_METHODS: dict[str, Callable[..., Any]] = {
    "_loglikelihood_tokens": _in_the_executor,
    "_detect_batch_size": _batch_size,
    "generate_until": harness_generation.with_seeds,
    "tok_batch_encode": harness_generation.encode_each,
    "_model_generate": harness_generation.generate_as_alone,
}


def _switch_the_model(module: types.ModuleType) -> None:
    is_known = hasattr(module, "stop_sequences_criteria") and all(hasattr(module.HFLM, name) for name in _METHODS)
    if is_known:
        vars(module)["stop_sequences_criteria"] = harness_generation.for_each_row(module.stop_sequences_criteria)
    for name, ours in (_METHODS if is_known else dict.fromkeys(("loglikelihood", "generate_until"), _warning)).items():
        setattr(module.HFLM, name, _switch(getattr(module.HFLM, name), ours))


def _switch(stock: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(lm: Any, /, *args: Any, **kwargs: Any) -> Any:
        return stock(lm, *args, **kwargs) if _compiler_for(lm) is None else ours(stock, lm, *args, **kwargs)

    return method


def _warning(stock: Callable[..., Any], lm: Any, *args: Any, **kwargs: Any) -> Any:
    warn_once(
        "bi_compile does not know this release of lm-evaluation-harness. What the harness computes around the model "
        "may depend on the batch. Install lm-eval 0.4.13.",
        lm.model,
    )
    return stock(lm, *args, **kwargs)


def _switch_the_cache(module: types.ModuleType) -> None:
    """Its keys do not name the model, so it would answer with the values of a stock run."""
    stock = module.CachingLM.__init__

    @functools.wraps(stock)
    def open_cache(self: Any, lm: Any, cache_db: str) -> None:
        stock(self, lm, cache_db if _compiler_for(lm) is None else f"{cache_db}.bi_compile")

    module.CachingLM.__init__ = open_cache
