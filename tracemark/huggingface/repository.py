"""Finds the files of a model, in a folder or on the hub, through the optional `transformers` and its hub client."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from http import HTTPStatus
from importlib import import_module
from pathlib import Path
from typing import Any, TypeAlias

from tracemark.errors import ArtifactError, ConversionError, UsageError, warn
from tracemark.ir.refusals import error_summary

Model: TypeAlias = Any
"""A `transformers.PreTrainedModel`."""
Config: TypeAlias = Any

CONFIG = "config.json"
PREPROCESSOR = "preprocessor_config.json"

_ROLES = {
    "config": CONFIG,
    "generation_config": "generation_config.json",
    "preprocessor_config": PREPROCESSOR,
    "processor_config": "processor_config.json",
    "tokenizer": "tokenizer.json",
    "tokenizer_config": "tokenizer_config.json",
    "special_tokens_map": "special_tokens_map.json",
    "chat_template": "chat_template.jinja",
}
# The older files that tokenizer.json replaces.
_VOCABULARY_ROLES = {
    "vocab": "vocab.json",
    "merges": "merges.txt",
    "added_tokens": "added_tokens.json",
    "wordpiece": "vocab.txt",
    "sentencepiece": "tokenizer.model",
    "spiece": "spiece.model",
    "sentencepiece_bpe": "sentencepiece.bpe.model",
    "source_sentencepiece": "source.spm",
    "target_sentencepiece": "target.spm",
}
_ADAPTER_FILES = {
    "config": "adapter_config.json",
    "weights": "adapter_model.safetensors",
    "pickled_weights": "adapter_model.bin",
}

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
    """Silence transformers' log, whose faults become errors here, and show its progress bars only on a terminal."""
    logging = transformers.logging
    with ExitStack() as restoring:
        restoring.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity(logging.CRITICAL)
        if logging.is_progress_bar_enabled() and not sys.stderr.isatty():
            restoring.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


def adapter_error(model: str, evidence: str) -> ConversionError:
    return ConversionError(
        f"{model} holds an adapter ({evidence}), which is not applied here. Merge it into the base model with peft, as "
        "in PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained(NEW_FOLDER), and convert that"
    )


@dataclass(frozen=True, slots=True)
class Repository:
    """The place that holds a model's files."""

    name: str
    """A folder, or a name on the hub."""
    revision: str | None
    """The revision on the hub, or None for a folder."""

    @staticmethod
    def find(given: str) -> "Repository":
        """Find a folder, NAME or NAME@REVISION. A model on the hub is pinned to a commit, so that its files agree."""
        if os.path.isdir(folder := os.path.expanduser(given)):
            repository = Repository(folder, None)
        else:
            name, _, revision = given.partition("@")
            repository = Repository(name, revision or "main")
        config = repository.file(CONFIG)
        if config and repository.revision:
            repository = replace(repository, revision=config.parent.name)
        if adapter := repository._present(_ADAPTER_FILES):
            raise adapter_error(given, next(iter(adapter.values())).name)
        if config is None:
            raise ArtifactError(f"{given} is not a transformers model: no {CONFIG} is found for it")
        return repository

    def file(self, name: str) -> Path | None:
        """Return the path of one of the model's files, downloading it if need be, or None if there is no such file."""
        if self.revision is None:
            return path if (path := Path(self.name, name)).is_file() else None
        try:
            return Path(hub.hf_hub_download(self.name, name, revision=self.revision))
        except hub.errors.RemoteEntryNotFoundError:
            return None
        except hub.errors.LocalEntryNotFoundError as error:
            # A mirror gives no reason with its status, and the cache remembers which files were not there.
            is_absent = _status(error) == HTTPStatus.NOT_FOUND
            if is_absent or hub.try_to_load_from_cache(self.name, name, revision=self.revision):
                return None
            raise ArtifactError(self._failure(name, error)) from error
        except Exception as error:
            raise ArtifactError(self._failure(name, error)) from error

    def settings(self, name: str) -> dict[str, Any]:
        """Return the object in a JSON file, or an empty one if there is no such file."""
        try:
            parsed = json.loads(path.read_bytes()) if (path := self.file(name)) else {}
        except (OSError, ValueError) as error:
            raise ArtifactError(f"cannot read {name} of {self.name}: {error}") from error
        if not isinstance(parsed, dict):
            raise ArtifactError(f"{name} of {self.name} is not a JSON object")
        return parsed

    def companions(self) -> dict[str, Path]:
        """Return, by role, the files that an app needs to make the model's inputs and read its outputs."""
        found = self._present(_ROLES)
        return found if "tokenizer" in found else found | self._present(_VOCABULARY_ROLES)

    def _present(self, roles: dict[str, str]) -> dict[str, Path]:
        found, unknown = {}, []
        for role, name in roles.items():
            try:
                if path := self.file(name):
                    found[role] = path
            except ArtifactError:
                unknown.append(name)
        if unknown:
            warn(f"the hub does not say whether {self.name} has these, so they are left out: {', '.join(unknown)}")
        return found

    def _failure(self, name: str, error: Exception) -> str:
        match error:
            case hub.errors.HFValidationError():
                return f"{self.name!r} is neither a folder nor a name that a model on the Hugging Face Hub can have"
            case hub.errors.GatedRepoError():
                return f"{self.name} is gated: ask for access on its page, and log in with `hf auth login`"
            case hub.errors.RepositoryNotFoundError():
                return f"{self.name} is neither a folder nor a model on the Hugging Face Hub that you may read"
            case hub.errors.RevisionNotFoundError():
                return f"{self.name} has no branch, tag or commit named {self.revision!r}"
            case hub.errors.LocalEntryNotFoundError() if status := _status(error):
                return f"{self.name} is not a folder, and the Hugging Face Hub answers {status} for its {name}"
            case hub.errors.LocalEntryNotFoundError():
                return f"the Hugging Face Hub cannot be reached, and {name} of {self.name} has not been downloaded"
        return f"cannot download {name} of {self.name}: {error_summary(error)}"


def _status(error: Exception) -> int | None:
    """Return the HTTP status of the hub's answer behind an error, if it answered."""
    cause: Any = error.__cause__
    return cause.response.status_code if isinstance(cause, hub.errors.HfHubHTTPError) else None
