"""`torch.compile(model, backend="batch_invariant")`: a sample has the same bits alone, batched and padded."""

from bi_compile import adapters, quantization, testing  # noqa: F401  # the first two connect to other libraries
from bi_compile.checking.explanation import explain
from bi_compile.checking.fingerprints import fingerprint
from bi_compile.checking.verification import verify
from bi_compile.declarations import declare_invariant
from bi_compile.eager import (
    disable_batch_invariant_mode,
    enable_batch_invariant_mode,
    is_batch_invariant_mode_enabled,
    set_batch_invariant_mode,
)
from bi_compile.errors import InvarianceWarning, UncoveredOpError
from bi_compile.sampling import sample
from bi_compile.tensor_parallel import tensor_parallel_plan
from bi_compile.wrapping import unwrap, wrap

__all__ = [
    "InvarianceWarning",
    "UncoveredOpError",
    "declare_invariant",
    "disable_batch_invariant_mode",
    "enable_batch_invariant_mode",
    "explain",
    "fingerprint",
    "is_batch_invariant_mode_enabled",
    "sample",
    "set_batch_invariant_mode",
    "tensor_parallel_plan",
    "testing",
    "unwrap",
    "verify",
    "wrap",
]
