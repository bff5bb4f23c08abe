"""The tables of Inductor's that the eager executor reads too. They load without Inductor's compiler."""

from typing import Any

from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table

SETTINGS: dict[str, Any] = config._config  # type: ignore[attr-defined]
