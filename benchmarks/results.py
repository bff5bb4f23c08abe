"""The JSON file of figures, which a run adds to row by row."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from benchmarks.timing import Row


def name_of(row: Row) -> str:
    return str(next(iter(row.values())))


def save(
    path: Path,
    table: str,
    machine: dict[str, object],
    names: Iterable[str],
    rows: list[Row],
    summaries: Callable[[list[Row]], list[Row]] | None = None,
) -> list[Row]:
    """Of the table's `names`, those without new rows keep their earlier ones. Returns the rows of this machine.

    An earlier row from another machine, or another version of the arithmetic, says so in its own `machine`.
    """
    tables: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {}
    earlier, measured = tables.get(table, {"rows": []}), {*map(name_of, rows)}
    rows = [*rows]
    for row in earlier["rows"]:
        source = row.pop("machine", earlier["machine"])
        if name_of(row) not in measured:
            rows.append(row if source == machine else row | {"machine": source})
    rows = [row for name in names for row in rows if name_of(row) == name]
    rows += summaries([row for row in rows if "machine" not in row]) if summaries else []
    draft = path.with_suffix(".draft")  # a run that is killed leaves a whole file
    draft.write_text(json.dumps(tables | {table: {"machine": machine, "rows": rows}}, indent=1) + "\n")
    draft.replace(path)
    return [row for row in rows if "machine" not in row]
