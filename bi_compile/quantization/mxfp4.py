"""In the mode, transformers loads gpt-oss with packed experts. Elsewhere it decodes them, or fetches Hub kernels."""

from typing import Any

from bi_compile.eager import state


def connect(auto: Any) -> None:
    stock = auto.AUTO_QUANTIZER_MAPPING["mxfp4"]

    def choose(config: Any, **settings: Any) -> Any:
        if state.current() is None or config.dequantize or not settings.get("pre_quantized", True):
            return stock(config, **settings)
        from bi_compile.quantization.mxfp4_experts import Loader  # which imports transformers' models

        return Loader(config, **settings)

    auto.AUTO_QUANTIZER_MAPPING["mxfp4"] = choose
