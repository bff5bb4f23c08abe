"""Functions of other libraries that have a form of ours in both executors. None of the libraries is imported here."""

from bi_compile.adapters import scans, trl  # noqa: F401
