"""Functions of other libraries that have a form of ours in both executors. Elsewhere they run as before."""

from bi_compile.adapters import scans, trl  # noqa: F401
