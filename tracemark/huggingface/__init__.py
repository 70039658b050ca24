"""Models of the `transformers` library. They need the extra `hf`."""

from tracemark.converter import Converter
from tracemark.support.files import PathLike, path_text

__all__ = ["from_pretrained"]


def from_pretrained(name: PathLike) -> Converter:
    """A converter with the entry points that `hf:NAME` has on the command line.

    `name` is a folder, or NAME or NAME@REVISION on the Hugging Face Hub. No code that comes with the model is run.
    """
    from tracemark.huggingface.pretrained import Pretrained

    return Pretrained(path_text(name)).converter
