"""Converts models of the `transformers` library by name, with no example inputs. This needs the extra `hf`."""

from tracemark.converter import Converter
from tracemark.support.files import PathLike, path_text

__all__ = ["from_pretrained"]


def from_pretrained(name: PathLike) -> Converter:
    """Load and export a `transformers` model, and return a `Converter` that is ready to `convert` it.

    `name` is a folder that `save_pretrained` wrote, or `NAME` or `NAME@REVISION` on the Hugging Face Hub, as after
    `hf:` on the command line. The weights are loaded as float32. No code that comes with the model is run.

    An encoder-decoder gets the entry points `encode` and `decode`, and any other model gets `main`. A model that
    generates text keeps its key-value cache as state, so each call takes only the new tokens.
    """
    from tracemark.huggingface.pretrained import Pretrained

    return Pretrained(path_text(name)).converter
