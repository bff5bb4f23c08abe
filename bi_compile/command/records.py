"""The file of `--save` and `--against`."""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypedDict

from bi_compile.command import WrongCall

FORMAT = "bi-compile digests"
VERSION = 1


class Sample(TypedDict):
    """By the name of the model's argument."""

    tokens: dict[str, list[int]]
    noise: dict[str, list[int]]  # the shape of an image or a sound


class Call(TypedDict):
    layer: str
    input: str
    output: str


@dataclasses.dataclass
class Record:
    model: str
    dtype: str
    random_layers: int | None
    fingerprint: dict[str, object]
    samples: list[Sample]
    outputs: dict[str, str]
    calls: list[Call]  # in the order in which they return
    weights: dict[str, str]
    buffers: dict[str, str]


def read(path: Path) -> Record:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise WrongCall(f"cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise WrongCall(f"{path} is damaged, or was not written by --save: it is not JSON ({error}).") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise WrongCall(f'{path} was not written by --save: it has no "format": "{FORMAT}".')
    if isinstance(version := content.get("version"), int) and version > VERSION:
        raise WrongCall(f"{path} has version {version}, and this release reads version {VERSION}. Upgrade bi-compile.")
    if content.pop("checksum", None) == _checksum(content):
        with contextlib.suppress(KeyError):
            return Record(**{field.name: content[field.name] for field in dataclasses.fields(Record)})
    raise WrongCall(f"{path} is damaged: its content has changed since --save wrote it. Copy or save it again.")


def check_writable(path: Path) -> None:
    with _draft_of(path) as draft:
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise WrongCall(f"cannot write {path}: it is {'read-only' if path.is_file() else 'not a file'}.")
        draft.touch()


def write(path: Path, record: Record) -> None:
    content = {"format": FORMAT, "version": VERSION} | dataclasses.asdict(record)
    with _draft_of(path) as draft:
        with draft.open("w", encoding="ascii") as file:
            print(json.dumps(content | {"checksum": _checksum(content)}, indent=1), file=file, flush=True)
            os.fsync(file)
        draft.replace(os.path.realpath(path))


@contextlib.contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    """In the file's folder, so that it can take the file's place in one step."""
    draft = Path(os.path.realpath(path)).parent / f".bi-compile-{os.urandom(8).hex()}"
    try:
        yield draft
    except OSError as error:
        raise WrongCall(f"cannot write {path}: {error.strerror}.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _checksum(content: dict[str, Any]) -> str:
    """Of the values, so that an editor may change the layout and the encoding."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
