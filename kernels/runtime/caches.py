"""Keeps compiled code, ours and PyTorch's, in a folder that is the user's own. The default has a known name in /tmp."""

import atexit
import functools
import hashlib
import os
import shutil
import stat
import tempfile
import warnings
from pathlib import Path

import torch

from bi_compile.kernels.runtime import moving
from bi_compile.kernels.runtime.private.core import default_cache_dir

_READ_ONLY = "it is read-only"


def use_private_caches() -> Path:
    """Inductor's cache folder. If it or Triton's is unfit, the process takes another from now on."""
    if os.environ.get("TRITON_CACHE_DIR") or torch.cuda.is_initialized():
        default = os.path.expanduser(os.environ.get("TRITON_HOME", "~")) + "/.triton/cache"
        moving.repair_triton_paths(_choose_folder("TRITON_CACHE_DIR", default))
    return _choose_folder("TORCHINDUCTOR_CACHE_DIR", default_cache_dir())


@functools.cache
def source_digest() -> str:
    """Of all our code that a cached kernel or graph may follow from."""
    digest = hashlib.sha256()
    for folder in (Path(__file__).parents[2] / name for name in ("passes", "kernels")):
        for path in sorted(each for each in folder.resolve().rglob("*") if each.suffix in (".py", ".h")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def has_private_headers() -> bool:
    """Inductor keeps precompiled headers in its default folder, whichever one is chosen."""
    return fault_of(Path(default_cache_dir())) is None


def fault_of(folder: Path) -> str | None:
    """Why `folder` cannot hold compiled code. It is made if it is missing."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        return f"it cannot be made ({error.strerror})"
    if (found := folder.stat()).st_uid not in (os.geteuid(), 0) or found.st_mode & stat.S_IWOTH:
        return "another user can write to it"
    return None if os.access(folder, os.R_OK | os.W_OK | os.X_OK) else _READ_ONLY


def _choose_folder(variable: str, default: str) -> Path:
    folder = Path(os.environ.get(variable) or default).absolute()
    if (fault := fault_of(folder)) is None:
        return folder
    spare = Path(os.path.expanduser("~/.cache/bi_compile"), variable.partition("_")[0].lower())
    if not spare.is_absolute() or fault_of(spare):
        spare = Path(tempfile.mkdtemp(prefix="bi_compile-"))
        atexit.register(_remove, spare, os.getpid())
    os.environ[variable] = str(spare)
    if fault == _READ_ONLY and os.access(folder, os.R_OK) and moving.copy_missing(folder, spare):  # as in an image
        return spare
    warnings.warn(
        f"Compiled code goes to {spare} and not to {folder}, since {fault}. Set {variable} to a folder of your own.",
        RuntimeWarning,
        stacklevel=2,
    )
    return spare


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        shutil.rmtree(folder, ignore_errors=True)
