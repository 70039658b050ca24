"""`transformers` and its hub client, which are an optional extra."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any, TypeAlias

from tracemark.errors import UsageError

Model: TypeAlias = Any
"""A `transformers.PreTrainedModel`."""
Config: TypeAlias = Any

_OLDEST = (5, 27)
_ADVICE = "install it with: pip install --upgrade transformers"


def _imported(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise UsageError(f"Hugging Face models need the package {name}; {_ADVICE}") from error


transformers = _imported("transformers")
hub = _imported("huggingface_hub")

if tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST:
    raise UsageError(f"Hugging Face models need a newer transformers than {transformers.__version__}; {_ADVICE}")


@contextmanager
def quiet() -> Iterator[None]:
    """Without the library's log, whose faults become errors here, and with its progress bars only on a terminal."""
    logging = transformers.logging
    with ExitStack() as restoring:
        restoring.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity(logging.CRITICAL)
        if logging.is_progress_bar_enabled() and not sys.stderr.isatty():
            restoring.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield
