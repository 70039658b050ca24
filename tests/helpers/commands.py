"""The commands and their options, as the parser has them."""

import typer

from tracemark.cli.app import app

GROUP = typer.main.get_command(app)
COMMANDS = GROUP.commands


def options(command):
    """By each of their flags."""
    return {flag: one for one in command.params if one.param_type_name == "option" for flag in one.opts}
