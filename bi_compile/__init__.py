"""`torch.compile(model, backend="batch_invariant")`: a sample has the same bits alone, batched and padded."""

from bi_compile.declarations import declare_invariant
from bi_compile.errors import InvarianceWarning, UncoveredOpError
from bi_compile.sampling import sample
from bi_compile.wrapping import unwrap, wrap

__all__ = ["InvarianceWarning", "UncoveredOpError", "declare_invariant", "sample", "unwrap", "wrap"]
