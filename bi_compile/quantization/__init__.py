"""Leads the quantized layers of other libraries to our products. Outside our executors, each library runs as before.

bitsandbytes calls operators of its own, which have rules. The others compute in Python, so a function of each gets a
switch when its module is imported. None of them is imported here.
"""

import importlib
from collections.abc import Callable
from types import ModuleType

from wrapt import register_post_import_hook

_WORKFLOWS = "torchao.quantization.quantize_.workflows"
# A library's module, and the function of ours that is called with it.
_HOOKS = {
    "bitsandbytes.nn.modules": "bitsandbytes.connect",
    _WORKFLOWS: "torchao.connect",
    "compressed_tensors.compressors.model_compressors.model_compressor": "compressed_tensors.connect_model",
    "compressed_tensors.quantization.lifecycle.forward": "compressed_tensors.connect_activations",
    "transformers.integrations.finegrained_fp8": "block_fp8.connect",
    "transformers.quantizers.auto": "mxfp4.connect",
}


def _hook(function: str) -> Callable[[ModuleType], None]:
    home, name = function.split(".")
    return lambda module: getattr(importlib.import_module(f"{__name__}.{home}"), name)(module)


for _module, _function in _HOOKS.items():
    register_post_import_hook(_hook(_function), _module)
