"""Whether the fast loop serves a model as it is now, and the runner that it keeps for it."""

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from bi_compile.eager import state
from bi_compile.kernels.runtime.private import eager
from bi_compile.quantization.bitsandbytes import scales_of
from bi_compile.quantization.compressed_tensors import MODELS
from bi_compile.quantization.models import plain_parts
from bi_compile.wrapping.companions import StepInputs
from bi_compile.wrapping.compiler import Compiler
from bi_compile.wrapping.generation.pages import Pool
from bi_compile.wrapping.generation.runner import Runner
from bi_compile.wrapping.generation.scheduler import Limits
from bi_compile.wrapping.generation.trial import Findings, Unserved, try_out
from bi_compile.wrapping.hugging_face import decoding, registries
from bi_compile.wrapping.other_libraries import home, innermost

LIMITS = {"cuda": Limits(tokens=8192, rows=512, page=16), "cpu": Limits(tokens=1024, rows=128, page=32)}
LIBRARY = "transformers.generation.utils"
_PARTS_OF_THE_LOOP = ["_sample", "_prefill", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"]
# Their own way to prepare a step only drops the token types, which mark images.
_MARKING_IMAGES = {f"transformers.models.{name}.modeling_{name}" for name in ("gemma3", "gemma4", "gemma4_unified")}
_PASSIVE_HOOKS = "transformers.utils.output_capturing", "bi_compile.wrapping.hugging_face.hooks", MODELS
_BOOKKEEPING = set(vars(nn.Module())) - {"training"}
_PLAIN = {bool, int, float, str, type(None), torch.dtype}


def settings_of(model: Any, parts: Iterable[nn.Module]) -> list[Any]:
    """All but the tensors' places and values that a step may depend on: adapters, switches and patched code too."""
    found: list[Any] = [torch.is_autocast_enabled(model.device.type), torch.get_autocast_dtype(model.device.type)]
    found += [torch.backends.cuda.matmul.fp32_precision, torch.get_default_dtype(), model.device, model.dtype]
    configs, kinds = {}, set()
    for part in parts:
        attributes = vars(part)
        found += type(part), [_plain(attributes[name]) for name in attributes if name not in _BOOKKEEPING]
        found += [x.dtype for x in eager.weights_of(part)]
        configs[id(attributes.get("config"))] = attributes.get("config")
        kinds.add(type(part))
    found += [_plain(getattr(each, "__dict__", None)) for each in configs.values()]
    files = {each.__module__ for each in kinds}
    functions = {each for name in files for each in vars(sys.modules[name]).values() if type(each) is type(home)}
    return [*found, {each.forward for each in kinds}, functions]


def _plain(value: Any) -> Any:
    if (kind := type(value)) in _PLAIN:
        return value
    if isinstance(value, dict):
        return [(key, _plain(each)) for key, each in value.items()]
    return [*map(_plain, value)] if isinstance(value, list | tuple | set) else kind


def _other_tensors(parts: list[nn.Module]) -> list[Tensor]:
    """Those that are no parameters."""
    held = [each for part in parts for each in vars(part).values() if type(each) is Tensor]
    return held + [each for part in parts for each in (*eager.buffers_of(part), *scales_of(part))]


def samples_of(weights: Iterable[Tensor]) -> list[float]:
    """One element of each. A write through `.data` shows in no version."""
    with state.suspended(), torch.no_grad():
        parts = [part for x in weights for part in plain_parts(x)]
        firsts = [x[(0,) * x.ndim].float() if x.numel() else x.new_ones((), dtype=torch.float32) for x in parts]
        return torch.stack(firsts).tolist() if firsts else []


@dataclasses.dataclass
class Served:
    """What is kept for one model between calls."""

    settings: list[Any]
    verdict: Findings | str
    zeros: list[bool]  # for each parameter. An adapter that starts at zero hides from the trial what it does
    idle: list[Runner] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Engine:
    """A model that is ready for one call."""

    model: Any
    compiler: Compiler
    served: Served
    findings: Findings
    weights: Hashable
    limits: Limits

    @contextlib.contextmanager
    def running(self, pools: list[Pool], width: int) -> Iterator[Runner]:
        """A call that finds the model's runner in use makes one of its own."""
        try:
            runner = self.served.idle.pop()
        except IndexError:
            runner = Runner(self.model, self.compiler, self.findings, self.limits.rows)
        try:
            with runner.holding(pools, self.limits.page, width, self.weights):
                yield runner
        finally:
            self.served.idle[:] = [runner]


def engine_for(entry: Any) -> Engine:
    """For the `generate` of a wrapped model. A walk over its modules takes as long as a token, so there is only one."""
    model, compiler, parts = entry.module, entry.compiler, [*entry.module.modules()]
    _check_code(model, parts)
    parameters = [each for part in parts for weight in eager.weights_of(part) for each in plain_parts(weight)]
    tensors = parameters + _other_tensors(parts)
    if any(type(x) not in (Tensor, nn.Parameter) or x.layout is not torch.strided for x in tensors):
        raise Unserved("the model has weights of a tensor subclass")
    if {x.device for x in parameters} != {model.device} or model.device.type not in LIMITS:
        raise Unserved("the model does not lie on one CPU or GPU")
    limits, served = LIMITS[model.device.type], vars(entry).get("served")
    is_as_tried = served is not None and served.settings == settings_of(model, parts)
    if served is None or not is_as_tried or any(samples_of(itertools.compress(parameters, served.zeros))):
        try:
            verdict: Findings | str = try_out(model, compiler, limits.page)
        except Unserved as reason:
            verdict = str(reason)
        served = entry.served = Served(settings_of(model, parts), verdict, [not x for x in samples_of(parameters)])
    if isinstance(served.verdict, str):
        raise Unserved(served.verdict)
    weights = tuple((x.data_ptr(), x.shape, x.stride(), x.dtype) for x in tensors)
    return Engine(model, compiler, served, served.verdict, weights, limits)


def _check_code(model: Any, parts: list[nn.Module]) -> None:
    """A step is one row of many requests' tokens, and a replay runs no Python. The user's code would notice both."""
    if model.config.is_encoder_decoder or getattr(model, "_is_stateful", False):
        raise Unserved("the model has an encoder or a recurrent state")
    if not registries.has_stock_attention(model.config.get_text_config()._attn_implementation):
        raise Unserved('the attention is neither transformers\' "sdpa" nor its "eager"')
    for name in _PARTS_OF_THE_LOOP:
        if not _does_as_the_library(model, name):
            raise Unserved(f"the model has its own {name}")
    hooks = [hook for part in parts for hook in eager.call_hooks(part)]
    if eager.has_global_hooks() or any(home(hook) not in _PASSIVE_HOOKS for hook in hooks):
        raise Unserved("the model has hooks")
    if not decoding.are_known(parts):
        raise Unserved("the model has layers from outside PyTorch, transformers and PEFT")


def marks_images(model: Any) -> bool:
    return home(innermost(model.prepare_inputs_for_generation, model)) in _MARKING_IMAGES


def _does_as_the_library(model: Any, name: str) -> bool:
    if home(innermost(method := getattr(model, name), model)) == LIBRARY or type(method) is StepInputs:
        return True
    return _is_peft_passing_on(method, model) or (name == "prepare_inputs_for_generation" and marks_images(model))


def _is_peft_passing_on(method: Any, model: Any) -> bool:
    if home(method) != "peft.peft_model" or method.__self__.active_peft_config.is_prompt_learning:
        return False
    return home(innermost(getattr(type(model), method.__name__), model)) == LIBRARY
