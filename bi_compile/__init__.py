"""`torch.compile(model, backend="batch_invariant")`: a sample has the same bits alone, batched and padded."""

from bi_compile import testing
from bi_compile.checking.explanation import explain
from bi_compile.checking.fingerprints import fingerprint
from bi_compile.checking.verification import verify
from bi_compile.declarations import declare_invariant
from bi_compile.errors import InvarianceWarning, UncoveredOpError
from bi_compile.sampling import sample
from bi_compile.tensor_parallel import tensor_parallel_plan
from bi_compile.wrapping import unwrap, wrap

__all__ = [
    "InvarianceWarning",
    "UncoveredOpError",
    "declare_invariant",
    "explain",
    "fingerprint",
    "sample",
    "tensor_parallel_plan",
    "testing",
    "unwrap",
    "verify",
    "wrap",
]
