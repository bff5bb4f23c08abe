"""Makes the hooks that transformers adds to a model traceable."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from bi_compile.kernels.runtime.private.eager import forward_hooks
from bi_compile.wrapping.hugging_face.support import is_model


def prepare_to_record(model: nn.Module, flags: dict[str, Any]) -> None:
    """transformers adds its hooks for hidden states and attentions on first use, under a lock that cannot be traced."""
    if any(value is True and name.lstrip("_").startswith("output_") for name, value in flags.items()):
        for part in filter(is_model, model.modules()):
            if getattr(part, "_can_record_outputs", None) and not _records(part):
                # It would hook an inner model again, which would then record everything twice.
                layers = [layer for inner in filter(_records, part.modules()) for layer in inner.modules()]
                hooks = [forward_hooks(layer).copy() for layer in layers]
                sys.modules["transformers.utils.output_capturing"].maybe_install_capturing_hooks(part)
                for layer, before in zip(layers, hooks, strict=True):
                    for key in forward_hooks(layer).keys() - before.keys():
                        del forward_hooks(layer)[key]


def _records(module: nn.Module) -> bool:
    return vars(module).get("_output_capturing_hooks_installed", False)


def replace_gradient_hooks(model: nn.Module) -> None:
    """`gradient_checkpointing_enable` hooks the embeddings with a `requires_grad_`, which Dynamo cannot trace."""
    for module in model.modules():
        for key, hook in forward_hooks(module).items():
            if getattr(hook, "__name__", "") in ("make_inputs_require_grads", "make_inputs_require_grad"):
                forward_hooks(module)[key] = _RequireGradient(module)


class _RequireGradient:
    def __init__(self, module: nn.Module) -> None:
        like = next((each for each in module.parameters() if not each.is_meta), torch.empty(0))
        self.zero = torch.zeros((), device=like.device, requires_grad=True)

    def __call__(self, module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        if output.requires_grad or not torch.is_grad_enabled():
            return output
        return output - self.zero.to(output) if torch.compiler.is_dynamo_compiling() else output.requires_grad_()
