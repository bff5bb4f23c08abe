"""Loads a model by name or from a folder, or builds a short one from its configuration."""

import contextlib
import os
import shlex
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from bi_compile.checking.verification import summary
from bi_compile.command import WrongCall, noise
from bi_compile.eager import set_batch_invariant_mode
from bi_compile.errors import InvarianceWarning
from bi_compile.options import Options

_DEPTHS = (
    *("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth"),
    *("encoder_layers", "decoder_layers", "num_encoder_layers", "num_decoder_layers"),
)


def usable_device(name: str | None) -> torch.device:
    try:
        Options.parse(None, None)
    except ValueError as error:
        raise WrongCall(str(error)) from None
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    devices = ["cpu", *["cuda"] * bool(gpus), *(f"cuda:{index}" for index in range(gpus))]
    if name is not None and name not in devices:
        raise WrongCall(f"there is no device {name!r} here. The devices are {', '.join(devices)}.")
    device = torch.device(name or ("cuda" if gpus else "cpu"))
    variable, usual = ("CC", ("gcc", "clang")) if device.type == "cuda" else ("CXX", ("g++", "clang++"))
    candidates = shlex.split(os.environ.get(variable, ""))[:1] or usual
    if not any(map(shutil.which, candidates)):
        raise WrongCall(
            f"torch.compile needs a compiler, and {candidates[0]} was not found. Install it, or set {variable}."
        )
    return device


def load_model(
    name: str,
    device: torch.device,
    dtype: str,
    layers: int | None,
    trust_remote_code: bool,
    is_stock: bool = False,
    portable: bool = False,
) -> Any:
    """With `layers`, no weights are read. Unless `is_stock`, MXFP4 experts stay packed.

    If `portable`, the buffers that it computes and the weights that it draws are the same on every machine.
    """
    building = _building_portably if portable else contextlib.nullcontext
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if Path(name).is_dir() and not (Path(name) / "config.json").exists():
        raise WrongCall(f"the folder {name} has no config.json.")
    if not Path(name).exists() and name.startswith((".", "/", "~")):
        raise WrongCall(f"there is no folder {name}.")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        kind = _model_class(config, trust_remote_code)
        trust = {"trust_remote_code": trust_remote_code} if kind.__name__.startswith("Auto") else {}
        if layers is None and (scheme := getattr(config, "quantization_config", None)):
            with set_batch_invariant_mode(scheme.get("quant_method") == "mxfp4" and not is_stock), building():
                return kind.from_pretrained(name, config=config, dtype=dtype, device_map=device, **trust).eval()
        if layers is None:
            with building():
                model, report = kind.from_pretrained(
                    name, config=config, dtype=dtype, output_loading_info=True, **trust
                )
            if portable:
                noise.replace_weights(model, report["missing_keys"])
            return model.to(device).eval()
        _shorten(config, layers)
        torch.manual_seed(0)
        chosen = (config.dtype or torch.float32) if dtype == "auto" else getattr(torch, dtype)
        with device, building():
            model = (kind.from_config if trust else kind._from_config)(config, dtype=chosen, **trust)
        if portable:
            noise.replace_weights(model)
        return model.eval()
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise WrongCall(f"{name} comes with its own Python code. Pass --trust-remote-code to run it.") from error
        hint = " Pass --random-weights to do without weights." if "safetensors" in str(error) and not layers else ""
        raise WrongCall(f"cannot load {name}: {summary(error)}{hint}") from error


@contextlib.contextmanager
def _building_portably() -> Iterator[None]:
    """What is drawn is replaced afterwards. A buffer that still follows the machine is named by the comparison."""
    with set_batch_invariant_mode(portable=True, uncovered="warn"), warnings.catch_warnings():
        warnings.simplefilter("ignore", InvarianceWarning)
        yield


def load_tokenizer(name: str, trust_remote_code: bool) -> Any:
    """None if the model has none. For a folder without its files, transformers makes up an empty one."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception:
        return None
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None


def _model_class(config: Any, trust_remote_code: bool) -> Any:
    """The class that was saved, or else the usual one for the model's type."""
    own = (
        [name for name in getattr(config, "auto_map", {}) if name.startswith("AutoModel")] if trust_remote_code else []
    )
    for name in (*sorted(own, reverse=True), *(config.architectures or ())):
        if hasattr(transformers, name):
            return getattr(transformers, name)
    if config.model_type in modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES:
        return transformers.AutoModelForSpeechSeq2Seq
    if config.model_type in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
        return transformers.AutoModelForSeq2SeqLM
    is_decoder = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    is_encoder = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return transformers.AutoModelForCausalLM if is_decoder and not is_encoder else transformers.AutoModel


def _shorten(config: Any, layers: int) -> None:
    """Keeps `layers` layers of each stack, of as many kinds as there is room for."""
    for part in (value for value in vars(config).values() if isinstance(value, transformers.PreTrainedConfig)):
        _shorten(part, layers)
    settings = vars(config)
    for name in _DEPTHS:
        if isinstance(depth := settings.get(name), int) and depth > layers:
            lists = {key: value for key, value in settings.items() if _is_for_each_layer(key, value, depth)}
            kinds = [repr([value[layer] for value in lists.values()]) for layer in range(depth)]
            kept = sorted(sorted(range(depth), key=lambda layer: kinds.index(kinds[layer]) != layer)[:layers])
            settings |= {key: [value[layer] for layer in kept] for key, value in lists.items()} | {name: layers}
    if isinstance(settings.get("first_k_dense_replace"), int):
        settings["first_k_dense_replace"] = min(settings["first_k_dense_replace"], layers - 1)
    if isinstance(settings.get("depths"), list | tuple):
        settings["depths"] = [min(depth, layers) for depth in settings["depths"]]


def _is_for_each_layer(name: str, value: Any, depth: int) -> bool:
    return (
        isinstance(value, list | tuple) and len(value) == depth and not name.startswith("conv_") and "token" not in name
    )
