"""The command's flags and what it prints."""

import contextlib
import enum
import functools
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, TextIO

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from bi_compile.checking.report import Report
from bi_compile.command import WRONG_CALL, WrongCall
from bi_compile.command.checking import Outcome, Scope, check_model
from bi_compile.command.reproducing import Reproduction
from bi_compile.kernels.runtime.progress import is_switched_on, showing

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
DEFAULT_LAYERS = 2
EAGER, COMPILED = "bi_compile, eager", "bi_compile, compiled"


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
    no_compile: Annotated[
        bool, typer.Option("--no-compile", help="Check only the eager executor, which takes much less time.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Record digests of the model's portable results in this file.")
    ] = None,
    against: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Compare with such a file, and name the first layer that differs."),
    ] = None,
) -> None:
    """Check that a model's bits ignore the batch, the padding, the phase and compiling, beside stock PyTorch.

    The eager executor's results come first, and then those of the compiled path.

    Exits with 0 if they do, 1 if they do not or the model is refused, and 2 if the check could not be made.

    With --save or --against, it checks instead that another machine or release gives the same bits.
    """
    from bi_compile.command import inputs, loading  # transformers is slow to import, and --help does not need it

    out = sys.stderr if as_json else sys.stdout
    has_title = False

    def show(outcome: Outcome, name: str, ours: Report | None) -> None:
        nonlocal has_title
        weights = " with random weights" * random_weights
        print("" if has_title else f"{model}{weights}, {subject['dtype']}, {outcome.fingerprint['device']}", file=out)
        has_title = True
        if ours is not None:
            _print_table(outcome.stock, name, ours, out)

    with _ending_a_wrong_call():
        if layers and not random_weights:
            raise WrongCall("--layers needs --random-weights.")
        if only and (save or against):
            raise WrongCall("--only does not apply to --save and --against.")
        kept = (layers or DEFAULT_LAYERS) if random_weights else None
        reproduction = Reproduction(model, dtype.value, kept, save, against) if save or against else None
        place, texts = loading.usable_device(device), inputs.read_prompts(prompts) if prompts else None
        with contextlib.redirect_stdout(sys.stderr):
            with _step(f"Loading {model}"):
                load = functools.partial(loading.load_model, model, place, dtype.value, kept, trust_remote_code)
                loaded = load(portable=bool(reproduction))
                batches = inputs.batches_for(loaded, loading.load_tokenizer(model, trust_remote_code), texts)
            subject = {"model": model, "dtype": str(loaded.dtype).removeprefix("torch.")}
            outcome: Outcome | Reproduction
            if reproduction:
                with _step("Running the model with portable arithmetic"):
                    (outcome := reproduction).run(loaded, batches, bool(texts))
            else:
                outcome = check_model(
                    loaded,
                    batches,
                    only or [*Scope],
                    _step,
                    not no_compile,
                    lambda so_far: show(so_far, EAGER, so_far.eager),
                    functools.partial(load, is_stock=True) if getattr(loaded, "is_quantized", False) else None,
                )
            outcome.notes += inputs.left_out(loaded, batches, random_weights)

    if as_json:
        print(json.dumps(subject | {"random_weights": random_weights} | outcome.to_dict(), indent=2, allow_nan=False))
    elif isinstance(outcome, Reproduction):
        print(f"{model}{' with random weights' * random_weights}, {subject['dtype']}, portable, on {place}")
        print(*outcome.lines(), sep="\n")
    else:
        if not (no_compile and has_title):
            show(outcome, COMPILED, outcome.ours)
        unchecked = ["The compiled path was not checked."] * (no_compile and outcome.ours is not None)
        print(*outcome.notes, *unchecked, *outcome.problems, outcome.verdict, sep="\n")
    raise typer.Exit(0 if outcome.ok else 1)


@app.command(add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def lm_eval(context: typer.Context) -> None:
    """Run lm-evaluation-harness, with its own arguments, on a wrapped model."""
    from bi_compile.command.evaluating import run_harness

    with _ending_a_wrong_call():
        run_harness(context.args)


@contextlib.contextmanager
def _ending_a_wrong_call() -> Iterator[None]:
    try:
        yield
    except WrongCall as error:
        print(f"bi-compile: {error}", file=sys.stderr)
        raise typer.Exit(WRONG_CALL) from None


@contextlib.contextmanager
def _step(title: str) -> Iterator[None]:
    """A running clock on a terminal, and a line at each end in a log."""
    start, is_wanted = time.monotonic(), is_switched_on()
    if is_wanted and not sys.stderr.isatty():
        print(f"{title} ...", file=sys.stderr, flush=True)
    with showing(title):
        yield
    if is_wanted:
        print(f"{title}: {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)


def _print_table(stock: Report | None, name: str, ours: Report, out: TextIO) -> None:
    table = Table("Elements changed", "stock PyTorch", name, box=box.MARKDOWN, show_edge=False)
    stocks = {axis.name: axis for axis in ([] if stock is None else stock.axes)}
    for axis in ours.axes:
        cells = [each.cells() if each else ("-", "-") for each in (stocks.get(axis.name), axis)]
        table.add_row(axis.name, *(cell[0] if cell[1] == "-" else f"{cell[0]}, {cell[1]}" for cell in cells))
    Console(file=out, highlight=False).print(table)
    print(*ours.notes(), sep="\n", end="\n" * bool(ours.notes()), file=out, flush=True)
