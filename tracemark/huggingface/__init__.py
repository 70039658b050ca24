"""Converts models of the `transformers` library by name, with no example inputs. This needs the extra `hf`."""

from tracemark.converter import CheckResult, Converter
from tracemark.converter.optimization import Precision
from tracemark.converter.weights import Weights
from tracemark.formats.bundle.folder_writer import refuse_if_taken
from tracemark.support.files import PathLike, path_text

__all__ = ["convert_for_hub", "from_pretrained"]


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


def convert_for_hub(
    name: PathLike,
    folder: PathLike,
    *,
    precision: Precision | None = None,
    weights: Weights | None = None,
    check: bool = True,
    target: str | None = None,
    opset: int | None = None,
    external_data: bool = False,
    debug: str = "locations",
) -> CheckResult:
    """Convert a `transformers` model to a folder that other libraries load, and return the result of its check.

    Those are sentence-transformers, Optimum, transformers.js and ONNX Runtime GenAI. `folder` must be new or empty,
    and appears whole or not at all. `name` and `weights` are as for `from_pretrained`, `precision` and `check` as for
    `Converter.convert`, and the other arguments as for `Program.save_onnx`. The `target` is by default `"onnxruntime"`
    for int8 and int4, and otherwise `"standard"`.
    """
    from tracemark.huggingface.hub.model import HubModel

    refuse_if_taken(folder)
    model = HubModel(path_text(name), weights)
    program = model.converter.convert(precision=precision, weights=weights, check=check)
    model.save(program, folder, target=target, opset=opset, external_data=external_data, debug=debug)
    assert program.check_result is not None
    return program.check_result
