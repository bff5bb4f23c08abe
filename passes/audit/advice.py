"""The words of a refusal. Those of some other libraries' operators name the setting that works."""

VOUCHING = " To vouch for an operator of your own, call bi_compile.declare_invariant(op)."
_CPU_LAYOUT = (
    "bitsandbytes has given this weight its CPU layout, in a call without the guarantee. Call "
    "bi_compile.wrap(model), which restores it, or load the model again."
)
_ADVICE = {
    "bitsandbytes.int8_vectorwise_quant": (
        "LLM.int8() takes a column out of all rows if one row has an outlier there. Load the model with "
        "llm_int8_threshold=0.0. If it was saved in 8 bits, set that in the quantization_config of its config.json."
    ),
    **{f"bitsandbytes.{name}_4bit": _CPU_LAYOUT for name in ("gemv", "gemm", "dequantize")},
    **dict.fromkeys(
        ("bitsandbytes.quantize_4bit", "bitsandbytes.quantize_blockwise"),
        "Its blocks reach from one row into the next. If this is a weight, load the model outside the mode.",
    ),
    **dict.fromkeys(
        ("mslk.bf16i4bf16_rowwise", "mslk.bf16i4bf16_shuffled", "mslk.f8i4bf16_rowwise", "mslk.f8i4bf16_shuffled"),
        "Quantize with Int4WeightOnlyConfig(), in groups of a multiple of 32.",
    ),
    "quantization.dynamic_scale_for_a_whole_tensor": (
        "The largest value of the whole batch sets each row's rounding. Give each row a scale of its own, with "
        'granularity=PerRow() in torchao, or with strategy="token" in compressed-tensors.'
    ),
}


def advice_for(operator: str) -> str:
    """A line, or nothing."""
    return f"{_ADVICE[operator]}\n" if operator in _ADVICE else ""


def refusal(operator: str, line: str, obstacle: str = "", circumstance: str = "") -> str:
    """Whole lines, which the way out follows. `obstacle` is that of an operator which only lacks portable bits."""
    if obstacle:
        return f"{operator} has no portable form.\n  {line}\n{obstacle}\n"
    return f"{operator}{circumstance} has no batch-invariant form.\n  {line}\n{advice_for(operator)}"
