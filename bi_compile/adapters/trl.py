"""TRL's log-probabilities take none of its Triton kernels, and get the sampler's bits."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from wrapt import register_post_import_hook

from bi_compile.kernels.runtime.private.core import patched
from bi_compile.switches import is_ours, switch_over

MOST_LOGITS = 2**27  # that exist at one time
# The arguments of TRL's fused head. A call with any other keeps TRL's formula, which is invariant too.
_KNOWN = {"hidden", "weight", "bias", "targets", "temperature", "chunk_size", "final_logit_softcapping"}
_KNOWN |= {"logit_scale", "outputs", "support_ids", "score_ids", "vocab_size"}
# In the order of its results, after the log-probabilities: each from those of all tokens, the scores and the targets.
_OUTPUTS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "entropy": lambda log_probs, *_: -(log_probs.exp() * log_probs).sum(1),
    "log_sum_sq_probs": lambda log_probs, *_: (2 * log_probs.detach()).logsumexp(1),
    "mean_logits": lambda _, scores, __: scores.detach().mean(1),
    "is_top1": lambda _, scores, targets: scores.argmax(1) == targets,
}


def _connect_kernels(kernels: Any) -> None:
    switch_over(kernels, "_use_triton", lambda *_: False)
    if (head := getattr(kernels, "ChunkedLogProbFunction", None)) is not None:
        switch_over(head, "apply", functools.partial(_head, [*inspect.signature(head.forward).parameters][1:]))


def _connect_utilities(utilities: Any) -> None:
    switch_over(utilities, "_supports_trl_loss_kernel", lambda *_, **__: False)
    if hasattr(utilities, name := "_use_triton"):  # here it only decides to score no token of a prompt
        setattr(utilities, name, inspect.unwrap(getattr(utilities, name)))


def _connect_rollouts(utilities: Any) -> None:
    if stock := getattr(utilities, name := "_unwrap_model_for_generation", None):
        setattr(utilities, name, functools.wraps(stock)(functools.partial(_generating, stock)))


@contextlib.contextmanager
def _generating(stock: Callable[..., Any], model: Any, accelerator: Any, *rest: Any, **named: Any) -> Iterator[Any]:
    """In a scoring pass's dtypes. accelerate's autocast is on a PEFT model's `forward`, which `generate` skips."""
    from bi_compile.wrapping import compiler_of  # which imports this package
    from bi_compile.wrapping.hugging_face.seeding import is_in_a_trainer
    from bi_compile.wrapping.resuming import setting

    with stock(model, accelerator, *rest, **named) as unwrapped, contextlib.ExitStack() as stack:
        if is_ours() or any(map(compiler_of, model.modules())):
            stack.enter_context(accelerator.autocast())
            stack.enter_context(setting(is_in_a_trainer, True))
            for part in model.modules():
                if getattr(forward := vars(part).get("forward"), "__name__", "") == "cast_forward_to_fp32":
                    in_float32 = torch.autocast(accelerator.device.type, enabled=False)(forward)
                    stack.enter_context(patched([(part, "forward", in_float32)]))
        yield unwrapped


def _head(names: list[str], stock: Callable[..., Any], *arguments: Any) -> Any:
    """The outputs that are asked for must not choose the formula: DPO asks its two models for different ones."""
    given = dict(zip(names, arguments, strict=False))
    if given.keys() != _KNOWN or given["support_ids"] is not None or given["score_ids"] is not None:
        return stock(*arguments)
    rows = max(MOST_LOGITS // len(given["weight"]), 1)
    chunks = zip(given["hidden"].split(rows), given["targets"].split(rows), strict=True)
    results = [checkpoint(_scored, given, *each, use_reentrant=False, preserve_rng_state=False) for each in chunks]
    return *(None if each[0] is None else torch.cat(each) for each in zip(*results, strict=True)), None


def _scored(given: dict[str, Any], hidden: Tensor, targets: Tensor) -> list[Any]:
    """In the steps and the dtypes of a model's own head and of `generate`."""
    bias = None if given["bias"] is None else given["bias"].to(hidden.dtype)
    logits = torch.nn.functional.linear(hidden, given["weight"].to(hidden.dtype), bias)
    logits = logits if given["vocab_size"] is None else logits[:, : given["vocab_size"]]
    logits = logits if given["logit_scale"] == 1 else logits * given["logit_scale"]
    if (cap := given["final_logit_softcapping"]) is not None:
        logits = torch.tanh(logits / cap) * cap
    scores = logits.float() if given["temperature"] == 1 else logits.float() / given["temperature"]
    log_probs = scores.log_softmax(1)
    others = [of(log_probs, scores, targets) if name in given["outputs"] else None for name, of in _OUTPUTS.items()]
    return [log_probs.gather(1, targets[:, None])[:, 0], *others]


register_post_import_hook(_connect_kernels, "trl.kernels.chunked_logprob")
register_post_import_hook(_connect_kernels, "trl.kernels.chunked_divergence")
register_post_import_hook(_connect_utilities, "trl.trainer.utils")
register_post_import_hook(_connect_rollouts, "trl.models.utils")
