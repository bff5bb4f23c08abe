"""The command's flags and what it prints."""

import contextlib
import enum
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from bi_compile.command import WRONG_CALL, WrongCall
from bi_compile.command.checking import Outcome, Scope, check_model

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
DEFAULT_LAYERS = 2


class Dtype(enum.StrEnum):
    auto = "auto"
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


@app.callback()
def _commands() -> None:
    """Batch-invariant torch.compile."""


@app.command()
def check(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A name on the Hugging Face Hub, or a folder.")],
    device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. The GPU if there is one.")] = None,
    dtype: Annotated[Dtype, typer.Option(help="auto is the model's own.")] = Dtype.auto,
    prompts: Annotated[Path | None, typer.Option(help="A text file with one prompt on each line.")] = None,
    only: Annotated[list[Scope] | None, typer.Option(help="Check only this. It may be given again.")] = None,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Build the model from its configuration, with few layers.")
    ] = False,
    layers: Annotated[
        int | None, typer.Option(min=1, help=f"How many layers --random-weights keeps: {DEFAULT_LAYERS} unless given.")
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the Python code that comes with the model.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
) -> None:
    """Check that a model's bits ignore the batch, the padding, the phase and compiling, beside stock PyTorch.

    Exits with 0 if they do, 1 if they do not or the model is refused, and 2 if the check could not be made.
    """
    from bi_compile.command import inputs, loading  # transformers is slow to import, and --help does not need it

    try:
        if layers and not random_weights:
            raise WrongCall("--layers needs --random-weights.")
        place, texts = loading.usable_device(device), inputs.read_prompts(prompts) if prompts else None
        with contextlib.redirect_stdout(sys.stderr):
            with _step(f"Loading {model}"):
                kept = (layers or DEFAULT_LAYERS) if random_weights else None
                loaded = loading.load_model(model, place, dtype.value, kept, trust_remote_code)
                batches = inputs.batches_for(loaded, loading.load_tokenizer(model, trust_remote_code), texts)
            outcome = check_model(loaded, batches, only or [*Scope], _step)
            outcome.notes = inputs.left_out(loaded, batches, random_weights)
    except WrongCall as error:
        print(f"bi-compile: {error}", file=sys.stderr)
        raise typer.Exit(WRONG_CALL) from None

    subject = {"model": model, "dtype": str(loaded.dtype).removeprefix("torch."), "random_weights": random_weights}
    if as_json:
        print(json.dumps(subject | outcome.to_dict(), indent=2, allow_nan=False))
    else:
        weights = " with random weights" * random_weights
        _print(f"{model}{weights}, {subject['dtype']}, {outcome.fingerprint['device']}", outcome)
    raise typer.Exit(0 if outcome.ok else 1)


@contextlib.contextmanager
def _step(title: str) -> Iterator[None]:
    """A running clock on a terminal, and a line at each end in a log."""
    console, start = Console(stderr=True), time.monotonic()
    if not console.is_terminal:
        print(f"{title} ...", file=sys.stderr, flush=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        progress.add_task(title, total=None)
        yield
    print(f"{title}: {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)


def _print(title: str, outcome: Outcome) -> None:
    print(title)
    if outcome.ours is not None and outcome.stock is not None:
        table = Table("Elements changed", "stock PyTorch", "batch_invariant", box=box.MARKDOWN, show_edge=False)
        stock = {axis.name: axis for axis in outcome.stock.axes}
        for axis in outcome.ours.axes:
            cells = [each.cells() if each else ("-", "-") for each in (stock.get(axis.name), axis)]
            table.add_row(axis.name, *(cell[0] if cell[1] == "-" else f"{cell[0]}, {cell[1]}" for cell in cells))
        Console(highlight=False).print(table)
        print(*outcome.ours.notes(), sep="\n", end="\n" * bool(outcome.ours.notes()))
    print(*outcome.notes, *outcome.problems, outcome.verdict, sep="\n")
