"""What `wrap` knows about transformers. Nothing here imports it: a model of its kind has done so already."""

import inspect
import sys
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from bi_compile import dynamo
from bi_compile.errors import warn_once

Arguments = tuple[Any, dict[str, Any]]

# What each switch may be set to, and the call that sets it.
_IMPLEMENTATIONS = {
    "_attn_implementation": (("sdpa", "eager"), 'model.set_attn_implementation("sdpa")'),
    "_experts_implementation": (("grouped_mm", "batched_mm", "auto"), 'model.set_experts_implementation("grouped_mm")'),
}


def is_model(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def check_supported(module: nn.Module, model: nn.Module) -> None:
    """Refuses by name what would void the guarantee, in a part of `model`."""
    kinds = getattr(module, "rope_type", None)
    for kind in kinds.values() if isinstance(kinds, dict) else [kinds]:
        if isinstance(kind, str) and ("dynamic" in kind or kind == "longrope"):
            raise ValueError(
                f"{type(module).__name__} has rope_type={kind!r}, a RoPE whose frequencies follow the longest sequence "
                'in the batch. Load the model with a fixed one, such as "default", "linear" or "yarn".'
            )
    if getattr(module, "attn_temperature_tuning", False) and not getattr(module, "use_rope", True):
        warn_once(
            f"With attn_temperature_tuning, the model counts left padding as positions, so a batch that is padded to "
            f"{module.floor_scale} tokens or more is not invariant.",
            model,
        )
    check_switches(module)


def check_switches(module: nn.Module) -> None:
    """They can be set after `wrap` too."""
    has_experts = hasattr(module, "num_experts") and hasattr(module, "down_proj")
    for switch, (allowed, remedy) in _IMPLEMENTATIONS.items():
        applies = has_experts if "experts" in switch else is_model(module)
        chosen = getattr(getattr(module, "config", None), switch, None) if applies else None
        if chosen is not None and chosen not in allowed:
            raise ValueError(f"bi_compile cannot see into {switch[1:]}={chosen!r}. Call {remedy}.")


def refuse_continuous_batching() -> NoReturn:
    raise ValueError(
        'A wrapped model cannot serve continuous batching (generate_batch, cache_implementation="paged"), which packs '
        "its requests into one row of a paged cache. Call generate with a padded batch, or bi_compile.unwrap(model)."
    )


class Inputs:
    """Prepares the arguments of one model's `forward`."""

    first_position = 0

    def __init__(self, model: Any) -> None:
        parameters = inspect.signature(type(model).forward).parameters
        self.names = tuple(name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD)[1:]
        self.counts_positions = "position_ids" in parameters and _is_plain_decoder(model)
        self.first_position = int(any(type(part).__name__ == "PaliGemmaModel" for part in model.modules()))

    @property
    def takes_all_tokens(self) -> bool:
        """XLM and its kin are given the cached tokens again, and without a mask they make one from `lengths`."""
        return "lengths" in self.names

    def in_one_form(self, args: Any, kwargs: dict[str, Any]) -> Arguments:
        """Equivalent calls are spelled alike, so that they share a graph."""
        args, kwargs = self._by_name(args, kwargs)
        tokens, cache = _tokens(kwargs), _cache(kwargs)
        if ".continuous_batching." in type(cache).__module__:  # from a manager that `wrap` did not see made
            refuse_continuous_batching()
        if cache is not None and not getattr(cache, "is_compileable", True):
            for layer in _layers(cache):  # prefill leaves them in another layout than decode does
                if isinstance(getattr(layer, "keys", None), Tensor):
                    layer.keys, layer.values = layer.keys.contiguous(), layer.values.contiguous()
        if self.counts_positions and tokens is not None and cache is not None and not self.takes_all_tokens:
            if kwargs.get("attention_mask") is None and not cache.is_compileable:  # `generate` drops a mask of ones
                size = (len(tokens), cache.get_seq_length() + tokens.shape[1])
                kwargs["attention_mask"] = torch.ones(size, dtype=torch.long, device=tokens.device)
            if isinstance(positions := kwargs.get("position_ids"), Tensor) and positions.ndim == 2:
                kwargs["position_ids"] = positions.expand(len(tokens), -1)
        args, kwargs = self.with_positions(args, kwargs)
        return args, {name: _dense(kwargs[name]) for name in sorted(kwargs)}

    def with_positions(self, args: Any, kwargs: dict[str, Any]) -> Arguments:
        """A decoder's positions count its real tokens, as in `generate`. Dynamo traces this for a nested model."""
        if not self.counts_positions:
            return args, kwargs
        args, kwargs = self._by_name(args, kwargs)
        mask, tokens, cache = kwargs.get("attention_mask"), _tokens(kwargs), _cache(kwargs)
        if kwargs.get("position_ids") is not None or tokens is None or not isinstance(mask, Tensor) or mask.ndim != 2:
            return args, kwargs
        seen = 0 if cache is None or self.takes_all_tokens else cache.get_seq_length()
        places = torch.arange(tokens.shape[1], device=mask.device) + seen
        positions = ((mask != 0).cumsum(1) - 1).clamp(min=0)[:, places] + self.first_position
        return args, {**kwargs, "position_ids": positions.to(tokens.device)}

    def _by_name(self, args: Any, kwargs: dict[str, Any]) -> Arguments:
        names = self.names[: len(args)]
        if len(names) < len(args) or any(name in kwargs for name in names):  # the model has its own answer to these
            return args, {**kwargs}
        return (), {**dict(zip(names, args, strict=True)), **kwargs}


def cache_parameter(model: Any) -> str:
    """Its name has changed between releases. Empty if there is none."""
    takes = inspect.signature(type(model).forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in takes), "")


def with_cache(model: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """An encoder-decoder that makes its own cache copies its configuration, which Dynamo cannot always trace."""
    if not (is_model(model) and model.config.is_encoder_decoder and _cache(kwargs) is None):
        return kwargs
    wanted = getattr(model.config, "use_cache", False) if kwargs.get("use_cache") is None else kwargs["use_cache"]
    name, has_decoder = cache_parameter(model), "decoder_input_ids" in inspect.signature(model.forward).parameters
    if not (wanted and name and has_decoder) or (model.training and model.is_gradient_checkpointing):
        return kwargs
    caches = sys.modules["transformers.cache_utils"]
    halves = (caches.DynamicCache(config=model.config) for _ in range(2))
    return kwargs | {name: caches.EncoderDecoderCache(*halves)}


def prepare_to_record(model: nn.Module, flags: dict[str, Any]) -> None:
    """transformers adds its hooks for hidden states and attentions on first use, under a lock that cannot be traced."""
    if any(value is True and name.lstrip("_").startswith("output_") for name, value in flags.items()):
        for part in filter(is_model, model.modules()):
            if getattr(part, "_can_record_outputs", None) and not _records(part):
                # It would hook an inner model again, which would then record everything twice.
                layers = [layer for inner in filter(_records, part.modules()) for layer in inner.modules()]
                hooks = [layer._forward_hooks.copy() for layer in layers]
                sys.modules["transformers.utils.output_capturing"].maybe_install_capturing_hooks(part)
                for layer, before in zip(layers, hooks, strict=True):
                    for key in layer._forward_hooks.keys() - before.keys():
                        del layer._forward_hooks[key]


def _records(module: nn.Module) -> bool:
    return vars(module).get("_output_capturing_hooks_installed", False)


def replace_gradient_hooks(model: nn.Module) -> None:
    """`gradient_checkpointing_enable` hooks the embeddings with a `requires_grad_`, which Dynamo cannot trace."""
    for module in model.modules():
        for key, hook in module._forward_hooks.items():
            if getattr(hook, "__name__", "") in ("make_inputs_require_grads", "make_inputs_require_grad"):
                module._forward_hooks[key] = _RequireGradient(module)


class _RequireGradient:
    def __init__(self, module: nn.Module) -> None:
        like = next((each for each in module.parameters() if not each.is_meta), torch.empty(0))
        self.zero = torch.zeros((), device=like.device, requires_grad=True)

    def __call__(self, module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        if output.requires_grad or not torch.is_grad_enabled():
            return output
        return output - self.zero.to(output) if torch.compiler.is_dynamo_compiling() else output.requires_grad_()


def pin_cache(kwargs: dict[str, Any]) -> None:
    """CUDA graphs may only change inputs that stay in place. A cache that was filled inside a graph does not say so."""
    for layer in _layers(_cache(kwargs)):
        for state in vars(layer).values():
            for tensor in state.values() if isinstance(state, dict) else [state]:
                if isinstance(tensor, Tensor) and tensor.is_cuda:
                    dynamo.mark_static_address(tensor)


def with_own_memory(output: Any, kwargs: dict[str, Any]) -> Any:
    """The next replay of a CUDA graph overwrites its results. `generate` copies a step's logits, and keeps the rest.

    Only its plain loop does: assisted decoding, which passes no `return_dict`, keeps the logits too.
    """
    is_step = kwargs.get("return_dict") and (_cache(kwargs) is not None or kwargs.get("cache_params") is not None)
    for name, value in list(output.items()) if isinstance(output, dict) else ():
        was_given = name.startswith("encoder_") and kwargs.get("encoder_outputs") is not None
        if not was_given and isinstance(value, tuple | list if is_step else tuple | list | Tensor):
            output[name] = tree_map_only(Tensor, torch.clone, value)
    return output


def _layers(cache: Any) -> list[Any]:
    parts = (cache, getattr(cache, "self_attention_cache", None), getattr(cache, "cross_attention_cache", None))
    return [layer for part in parts for layer in getattr(part, "layers", ())]


def _is_plain_decoder(model: Any) -> bool:
    """Whether it is causal, with positions that are by default 0, 1, 2 and so on."""
    parts = list(model.modules())
    own_scheme = ("get_rope_index", "create_position_ids_from_input_ids")
    if model.config.is_encoder_decoder or any(hasattr(part, name) for part in parts for name in own_scheme):
        return False
    return model.can_generate() or any(getattr(part, "is_causal", False) is True for part in parts)


def _tokens(kwargs: dict[str, Any]) -> Tensor | None:
    return kwargs.get("inputs_embeds") if kwargs.get("input_ids") is None else kwargs["input_ids"]


def _cache(kwargs: dict[str, Any]) -> Any:
    return kwargs.get("cache") if kwargs.get("past_key_values") is None else kwargs["past_key_values"]


def _dense(value: Any) -> Any:
    """Token tensors are small, and a slice of one would need a graph for its strides."""
    if isinstance(value, Tensor) and value.ndim == 2 and not value.is_floating_point() and value._is_view():
        return value.clone(memory_format=torch.contiguous_format)
    return value
