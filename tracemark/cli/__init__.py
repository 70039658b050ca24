"""Internal: the `tracemark` command. `app` gathers the `commands`, which share `options` and print by `terminal`."""

import atexit
import gc
import io
import sys
import warnings

from tracemark.cli.terminal import printable, show_error
from tracemark.errors import TracemarkError, TracemarkWarning
from tracemark.support.dependencies import naming_missing_packages


def main() -> None:
    """Run the command line, and exit with 0 on success, 1 on bad input and 2 on bad usage."""
    default_format = warnings.formatwarning

    def format_warning(message: Warning | str, category: type[Warning], *where: object, **more: object) -> str:
        if issubclass(category, TracemarkWarning):
            return f"warning: {printable(str(message), multiline=True)}\n"
        return default_format(message, category, *where, **more)  # type: ignore[arg-type]

    warnings.formatwarning = format_warning
    # Python's last collections would take seconds to go through torch, only to free memory that is about to go.
    # Triton, which torch's CUDA builds import, needs them, or it prints a list of its objects as leaks.
    atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A locale other than UTF-8 cannot spell every name and source line.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with naming_missing_packages():
            # An app's install may lack even typer.
            from tracemark.cli.app import app

            app()
    except TracemarkError as error:
        show_error(error)
        sys.exit(1)
    finally:
        warnings.formatwarning = default_format
