"""Turns plain text into samples for a precision, with the model's own tokenizer."""

import io
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, TypeVar

import torch

from tracemark.errors import ArtifactError, UsageError, warn
from tracemark.huggingface.entry_points import Tensors
from tracemark.huggingface.repository import Config
from tracemark.ir.refusals import error_summary
from tracemark.support.file_kinds import FileKind, kind_note
from tracemark.support.files import PathLike, map_file

_FEW_TOKENS, _MOST_TOKENS = 256, 8192
_MOST_CHARACTERS = 16 * _MOST_TOKENS
"""How much of a long text is worth tokenising."""
_PASSAGE = re.compile(r".{1,4096}(?=\s|\Z)|.{4096}", re.DOTALL)
_LONGEST_ROW, _TOKENS_IN_A_CALL = 256, 2048
_RESERVED_POSITIONS = 2
"""Some models count positions from after the padding token."""

_Piece = TypeVar("_Piece", bound=Sized)


def text_samples(
    find_files: Callable[[], Mapping[str, Path]],
    config: Config,
    texts: Sequence[PathLike],
    inputs: Mapping[str, Collection[str]],
) -> list[tuple[str, Tensors]]:
    """Return calls that take the texts through each entry point in turn, given the names of each one's `inputs`.

    A string is a text, and a path is a file of text. `find_files` returns the model's own, by role.
    """
    known = _inputs_for(torch.zeros(1, 1), config)
    if others := [name for names in inputs.values() for name in names if name not in known]:
        raise UsageError(f"text cannot be a sample for this model, which takes {others[0]}; give arrays instead")
    tokenizer = _tokenizer(find_files(), config)
    read = (text if isinstance(text, str) else _read_text(text) for text in texts)
    passages = [passage for text in read for passage in _PASSAGE.findall(text.strip())]
    encodings = map(tokenizer.encode, _spread(passages, _MOST_CHARACTERS))
    rows = _spread([one.ids for first in encodings for one in (first, *first.overflowing) if one.ids], _MOST_TOKENS)
    if not rows:
        raise UsageError("the samples hold no text")
    if (count := sum(map(len, rows))) < _FEW_TOKENS:
        warn(f"the samples have only {count} tokens, where a few thousand are best; a file is given as a Path")
    calls = (_inputs_for(ids, config) for ids in _batches(rows))
    return [(entry, {name: call[name] for name in names}) for call in calls for entry, names in inputs.items()]


def _read_text(path: PathLike) -> str:
    content = map_file(path)
    if note := kind_note(content, FileKind.JSON, FileKind.WEB_PAGE):
        raise ArtifactError(f"{os.fspath(path)} is not text{note}")
    try:
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(bytes(content[:4]))).read()
    except UnicodeDecodeError as error:
        fault = f"is not {error.encoding.upper()} text at byte {error.start:,}"
        raise ArtifactError(f"{os.fspath(path)} {fault}; save it as UTF-8") from None


def _tokenizer(files: Mapping[str, Path], config: Config) -> Any:
    """Load the tokenizer, set to cut a text into rows that the model can take."""
    from tokenizers import Tokenizer

    if "tokenizer" not in files:
        raise UsageError("the model has no tokenizer.json to read text with; give token ids as samples instead")
    try:
        tokenizer = Tokenizer.from_file(os.fspath(files["tokenizer"]))
    except Exception as error:
        raise ArtifactError(f"cannot read the model's tokenizer.json: {error_summary(error)}") from error
    context = (getattr(config, "max_position_embeddings", None) or 0) - _RESERVED_POSITIONS
    tokenizer.no_padding()
    tokenizer.enable_truncation(context if 0 < context < _LONGEST_ROW else _LONGEST_ROW)
    return tokenizer


def _spread(pieces: Sequence[_Piece], most: int) -> list[_Piece]:
    """Pick pieces evenly from start to end, with about `most` items in all."""
    count = min(len(pieces), max(1, len(pieces) * most // max(1, sum(map(len, pieces)))))
    return [pieces[index * len(pieces) // count] for index in range(count)]


def _batches(rows: Sequence[list[int]]) -> Iterator[torch.Tensor]:
    """Stack the rows that have one length. Padding would be measured as if it were text."""
    by_length = defaultdict(list)
    for row in rows:
        by_length[len(row)].append(row)
    for length, alike in by_length.items():
        yield from torch.tensor(alike).split(_TOKENS_IN_A_CALL // length)


def _inputs_for(ids: torch.Tensor, config: Config) -> Tensors:
    """Return every input that can be made of tokens. A decoder is given its encoder's text."""
    start = getattr(config, "decoder_start_token_id", None) or 0
    return {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "token_type_ids": torch.zeros_like(ids),
        "decoder_input_ids": torch.nn.functional.pad(ids[:, :-1], (1, 0), value=start),
    }
