"""The `tracemark` command."""

import io
import pkgutil
import sys
import warnings
from importlib import import_module

import typer

from tracemark.cli.terminal import printable
from tracemark.errors import TracemarkError, TracemarkWarning
from tracemark.version import VERSION

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

# A command is a module here with a function of the same name.
for _name in (module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")):
    if _command := getattr(import_module(f"{__name__}.{_name}"), _name, None):
        app.command()(_command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tracemark {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_show_version, is_eager=True, help="Show the version."),
) -> None:
    """Compile PyTorch models, keeping a source location on every op."""


def main() -> None:
    """Exits with 0 on success, 1 on bad input and 2 on bad usage."""
    default_format = warnings.formatwarning

    def format_warning(message: Warning | str, category: type[Warning], *where: object, **more: object) -> str:
        if issubclass(category, TracemarkWarning):
            return f"warning: {printable(str(message))}\n"
        return default_format(message, category, *where, **more)  # type: ignore[arg-type]

    warnings.formatwarning = format_warning
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A locale other than UTF-8 cannot spell every name and source line.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except TracemarkError as error:
        print(f"error: {printable(str(error), multiline=True)}", file=sys.stderr)
        sys.exit(1)
    finally:
        warnings.formatwarning = default_format
