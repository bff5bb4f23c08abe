"""The rules, by family. Importing this package fills the tables."""

from bi_compile.passes.rules import attention, contractions, ordering, pointwise, products, reductions

__all__ = ["attention", "contractions", "ordering", "pointwise", "products", "reductions"]
