"""Gathers the commands into one application."""

import pkgutil
from importlib import import_module

import typer

from tracemark.cli import commands
from tracemark.support.input_files import keeping_inputs
from tracemark.version import VERSION

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

# A command is a module with a function of the same name.
for _module in pkgutil.iter_modules(commands.__path__):
    app.command()(keeping_inputs()(getattr(import_module(f"{commands.__name__}.{_module.name}"), _module.name)))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tracemark {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_show_version, is_eager=True, help="Show the version."),
) -> None:
    """Compile PyTorch models, keeping a source location on every op."""
