"""Runs the command line of lm-evaluation-harness, and wraps the model that it loads."""

import importlib.util
import sys
from typing import Any

from bi_compile.command import WrongCall
from bi_compile.wrapping import wrap

MODEL_TYPES = "hf", "hf-auto", "huggingface"


def run_harness(arguments: list[str]) -> None:
    """It takes over the process, as the harness's own command does."""
    if importlib.util.find_spec("lm_eval") is None:
        raise WrongCall("lm-evaluation-harness is not installed. Run pip install 'lm-eval[hf]'.")
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api import registry

    def get_model(name: str) -> type:
        if name not in MODEL_TYPES:
            raise WrongCall(f"The model type {name!r} cannot be made batch-invariant. Use --model hf.")
        return _wrapping(stock(name))

    stock, registry.get_model = registry.get_model, get_model
    sys.argv = ["lm-eval", *arguments]
    cli_evaluate()


def _wrapping(kind: Any) -> type:
    class Wrapped(kind):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            try:
                wrap(self.model)
            except (TypeError, ValueError) as error:
                raise WrongCall(f"The model cannot be wrapped. {error}") from None
            print("bi-compile: The model is wrapped.", file=sys.stderr)

    return Wrapped
