"""The `minidnn` command. Each subcommand is a module that imports what it needs when it runs, so startup is short."""

import io
import os
import sys
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Annotated, NoReturn

import typer

from minidnn import parallel
from minidnn.cli import bench, doctor, evaluate, export, gradients, predict, summary, sweep, train
from minidnn.errors import MinidnnError
from minidnn.util.text import printable

app = typer.Typer(
    help="Train, evaluate and export neural networks. Start with: minidnn train mnist.yaml",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("train")(train.command)
app.command("eval")(evaluate.command)
app.command("predict")(predict.command)
app.command("export")(export.command)
app.command("summary")(summary.command)
app.command("gradients")(gradients.command)
app.command("sweep")(sweep.command)
app.command("bench")(bench.command)
app.command("doctor")(doctor.command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(doctor.version())
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Options that come before the command."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command and exit. A fault on the user's side ends it with a message, and no traceback."""
    try:
        try:
            with redirect_stdout(sys.stdout if parallel.world().is_root else io.StringIO()):
                app(arguments, prog_name="minidnn")
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        _discard_output()
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    except MinidnnError as error:
        _fail(str(error))
    except MemoryError as error:
        _fail(f"out of memory: {error}" if str(error) else "out of memory")
    except OSError as error:
        if error.filename is None:
            _discard_output()  # It may be the output itself that cannot be written.
        _fail(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error))


def _discard_output() -> None:
    """Keep Python from failing once more when it flushes at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _fail(message: str) -> NoReturn:
    try:
        world = parallel.world()
    except MinidnnError:  # MPI itself is what is missing.
        world = None
    if world and not world.is_root:
        time.sleep(2)  # If every rank met this fault, the first reports it and ends the job meanwhile.
    print("error: " + "\n".join(map(printable, message.split("\n"))), file=sys.stderr, flush=True)
    if world:
        world.abort(1)
    sys.exit(1)
