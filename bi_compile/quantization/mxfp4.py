"""Keeps the experts of gpt-oss packed as transformers loads them, unless it is asked to decode them."""

from typing import Any

from bi_compile.eager import state


def connect(auto: Any) -> None:
    stock = auto.AUTO_QUANTIZER_MAPPING["mxfp4"]

    def choose(config: Any, **settings: Any) -> Any:
        if state.is_switched_off() or config.dequantize or not settings.get("pre_quantized", True):
            return stock(config, **settings)
        from bi_compile.quantization.mxfp4_loader import Loader  # which imports transformers' models

        return Loader(config, **settings)

    auto.AUTO_QUANTIZER_MAPPING["mxfp4"] = choose
