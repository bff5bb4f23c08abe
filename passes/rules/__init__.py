"""The rules, by family. Importing this package fills the tables."""

from bi_compile.passes.rules import (  # noqa: F401
    attention,
    collectives,
    contractions,
    convolutions,
    experts,
    formulas,
    fused_layers,
    ordering,
    pointwise,
    pools,
    portable,
    products,
    quantized,
    recurrences,
    reductions,
    resizing,
    scans,
    scatters,
    special_functions,
    varlen,
)
