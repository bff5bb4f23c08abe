"""The `bi-compile` command. Its libraries are an extra, and are imported only when it runs."""

import importlib.util
import sys

WRONG_CALL = 2


class WrongCall(Exception):
    """The command cannot do what it was asked for. The message is one line."""


def main() -> None:
    for package in ("transformers", "typer", "rich", "bs4"):
        if importlib.util.find_spec(package) is None:
            print(
                f"bi-compile: {package} is not installed. Run pip install 'bi-compile[transformers]'.", file=sys.stderr
            )
            sys.exit(WRONG_CALL)
    from bi_compile.command.app import app

    app(prog_name="bi-compile")
