"""Gathers the commands into one application."""

import pkgutil
from importlib import import_module

import typer

from tracemark import cli
from tracemark.formats.input_files import keeping_inputs
from tracemark.version import VERSION

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

# A command is a module here with a function of the same name.
for _name in (module.name for module in pkgutil.iter_modules(cli.__path__) if not module.name.startswith("_")):
    if _command := getattr(import_module(f"{cli.__name__}.{_name}"), _name, None):
        app.command()(keeping_inputs()(_command))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tracemark {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_show_version, is_eager=True, help="Show the version."),
) -> None:
    """Compile PyTorch models, keeping a source location on every op."""
