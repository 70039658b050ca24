"""Converts models of the `transformers` library by name, with no example inputs. This needs the extra `hf`."""

from tracemark.converter import Converter
from tracemark.converter.weights import Weights
from tracemark.support.files import PathLike, path_text

__all__ = ["from_pretrained"]


def from_pretrained(name: PathLike, *, weights: Weights | None = None) -> Converter:
    """Load and export a `transformers` model, and return a `Converter` that is ready to `convert` it.

    `name` is a folder that `save_pretrained` wrote, or `NAME` or `NAME@REVISION` on the Hugging Face Hub, as after
    `hf:` on the command line. The weights are loaded as float32. No code that comes with the model is run.
    A PEFT adapter is merged into its base model.

    With `weights`, a checkpoint's path or a mapping from names to tensors, the model is built from its config alone,
    and `name` may be that JSON file. Each tensor is read when it is saved, as with the `weights` of `convert`.

    An encoder-decoder gets the entry points `encode` and `decode`, and any other model gets `main`. A model that
    generates text keeps its key-value cache as state, so each call takes only the new tokens. A
    sentence-transformers model also gets `embed`, which gives one vector for each text.
    """
    from tracemark.huggingface.pretrained import Pretrained

    converter = Pretrained(path_text(name), weights).converter
    if weights is not None:
        converter._weights = dict.fromkeys(converter._requests, weights)
    return converter
