"""Lets a cache folder that was filled in one place serve in another."""

import contextlib
import json
import os
import tempfile
from pathlib import Path

_PLACE = "bi_compile-place"  # a file that says where the folder last was


def copy_missing(source: Path, target: Path) -> bool:
    """Returns whether all files of `source` are now in `target` too."""
    try:
        for path in (each for each in source.rglob("*") if each.is_file() and each.name != _PLACE):
            if not (copy := target / path.relative_to(source)).exists():
                for folder in reversed(copy.parents):
                    if not folder.exists():
                        folder.mkdir(0o700, exist_ok=True)
                _write(copy, path.read_bytes(), 0o700)
                (target / _PLACE).unlink(missing_ok=True)
    except OSError:
        return False
    return True


def repair_triton_paths(folder: Path) -> None:
    """Triton lists a kernel's files by their absolute paths. After a move it would miss them, or read the old ones."""
    with contextlib.suppress(OSError):
        if (folder / _PLACE).read_bytes() == bytes(folder):
            return
    for listing in folder.glob("*/__grp__*"):
        with contextlib.suppress(OSError, ValueError, KeyError):  # Triton builds such a kernel again
            paths = (group := json.loads(listing.read_bytes()))["child_paths"]
            here = {name: str(listing.parent / Path(path).name) for name, path in paths.items()}
            if here != paths:
                _write(listing, json.dumps(group | {"child_paths": here}).encode(), 0o644)
    with contextlib.suppress(OSError):
        _write(folder / _PLACE, bytes(folder), 0o644)


def _write(path: Path, content: bytes, mode: int) -> None:
    """Other processes never see half of it."""
    handle, name = tempfile.mkstemp(dir=path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(content)
        os.chmod(name, mode)
        os.replace(name, path)
    finally:
        Path(name).unlink(missing_ok=True)
