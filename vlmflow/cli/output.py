"""How every command ends: its report on stdout, or its failure as one message on stderr."""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Annotated

import typer

from vlmcore.errors import InputError, VlmflowError, describe
from vlmcore.store.root import Store
from vlmflow.cli.reports import Report, run_report
from vlmflow.cli.terminal import printable
from vlmflow.tasks.services.progress import console

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]


class Output:
    """Prints a command's `report`, or its failure as one message with the right exit status."""

    def __init__(self, as_json: bool, show: Callable[[Report], None]) -> None:
        self._as_json, self._show = as_json, show
        self._quiet = redirect_stdout(sys.stderr)  # stdout is for the report alone
        self.report: Report = {}
        self.store: Store | None = None

    def __enter__(self) -> "Output":
        self._quiet.__enter__()
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._quiet.__exit__(None, None, None)
        if error is None:
            self._print(self.report)
            return
        if isinstance(error, KeyboardInterrupt):
            cause = "interrupted. The same command continues from what is stored."
        elif isinstance(error, VlmflowError | OSError):
            cause = describe(error)
        else:
            return
        if isinstance(error, VlmflowError) and error.run and self.store:
            if self._as_json or not isinstance(error, InputError):
                self._print(run_report(self.store, error.run) | {"error": cause})
        elif self._as_json:
            self._print({"state": "failed", "error": cause})
        console.print(f"error: {printable(cause)}", style="red", soft_wrap=True)
        raise typer.Exit(2 if isinstance(error, InputError) else 1)

    def _print(self, report: Report) -> None:
        if self._as_json:
            print(json.dumps(report, indent=2))
        else:
            self._show(report)
        sys.stdout.flush()  # `serve` goes on after its report
