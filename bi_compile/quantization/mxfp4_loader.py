"""transformers' loader of MXFP4. It would fetch a kernel from the Hub, or else decode the experts."""

from typing import Any

import torch
from torch import nn
from transformers import integrations
from transformers.integrations.mxfp4 import Mxfp4Dequantize
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from bi_compile.eager import state
from bi_compile.kernels.runtime.private.core import patched
from bi_compile.quantization.mxfp4_deferred import Defer, fill_buffers
from bi_compile.quantization.mxfp4_experts import PackedExperts


class Loader(Mxfp4HfQuantizer):
    """Our experts take the place of the Hub's. Decoding is put off, and in the mode it is never done."""

    is_packed = False

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        if state.current() is None:
            super().validate_environment(*args, **kwargs)

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:  # type: ignore[override]
        if state.current() is not None:
            return self._pack(model)
        hooks = [] if _needs_the_hub(model, kwargs) else [(integrations, "replace_with_mxfp4_linear", self._replace)]
        with patched(hooks):
            super()._process_model_before_weight_loading(model, **kwargs)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        fill_buffers(model)
        super()._process_model_after_weight_loading(model, **kwargs)

    def _replace(self, model: nn.Module, **_: Any) -> nn.Module:
        if not self.quantization_config.dequantize:
            self._pack(model)
        return model

    def _pack(self, model: nn.Module) -> None:
        self.is_packed, skipped = True, self.quantization_config.modules_to_not_convert
        for name, module in [*model.named_modules()]:
            if type(module) is GptOssExperts and should_convert_module(name, skipped):
                model.set_submodule(name, PackedExperts(module))

    def get_weight_conversions(self) -> Any:
        conversions = [] if self.is_packed else super().get_weight_conversions()
        for steps in (each.operations for each in conversions):
            steps[:] = [Defer(self) if type(each) is Mxfp4Dequantize else each for each in steps]
        return conversions

    @property
    def is_trainable(self) -> bool:
        return self.is_packed or super().is_trainable

    @property
    def is_compileable(self) -> bool:
        return self.is_packed or super().is_compileable


def _needs_the_hub(model: Any, loading: dict[str, Any]) -> bool:
    """Ours are not sharded, and run on CUDA and on CPUs."""
    device = torch.accelerator.current_accelerator() or torch.device("cpu")
    is_sharded = getattr(model.config, "distributed_config", None) is not None
    return is_sharded or loading.get("use_kernels", False) or device.type not in ("cpu", "cuda")
