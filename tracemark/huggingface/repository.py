"""Finds the files of a model, in a folder or on the hub, through the optional `transformers` and its hub client."""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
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
MODULES = "modules.json"
SENTENCE_CONFIG = "config_sentence_transformers.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_MOST_REQUESTS = 16

_OLDEST = (5, 27)
_ADVICE = "install it with: pip install --upgrade {}"


def imported(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise UsageError(f"this Hugging Face model needs the package {name}; {_ADVICE.format(name)}") from error


transformers = imported("transformers")
hub = imported("huggingface_hub")

if tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST:
    raise UsageError(f"transformers {transformers.__version__} is too old; {_ADVICE.format('transformers')}")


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


@dataclass(frozen=True, slots=True)
class Repository:
    """The place that holds a model's files."""

    name: str
    """A folder, or a name on the hub."""
    revision: str | None
    """The revision on the hub, or None for a folder."""
    is_adapter: bool = False
    base: "Repository | None" = None
    """The model that an adapter is for, unless that lies beside it. It has the files that the adapter lacks."""
    _files: dict[str, Path | None] = field(default_factory=dict)
    """What has been looked up, so that the hub is asked once."""

    @staticmethod
    def find(given: str) -> "Repository":
        """Find a folder, a config's file, NAME or NAME@REVISION, and the base model if that holds an adapter."""
        if given.endswith(".json") and os.path.isfile(path := os.path.expanduser(given)):
            return Repository(os.path.dirname(path) or os.curdir, None, _files={CONFIG: Path(path)})
        repository = Repository._at(given)
        if not repository.is_adapter or (repository.file(CONFIG) and repository.own_weights()):
            return repository
        settings = repository.settings(ADAPTER_CONFIG)
        if not isinstance(name := settings.get("base_model_name_or_path"), str) or not name:
            raise ArtifactError(f"{ADAPTER_CONFIG} of {given} does not name its base model, in base_model_name_or_path")
        revision = None if os.path.isdir(name) else settings.get("revision")
        try:
            base = Repository._at(f"{name}@{revision}" if revision else name)
        except ArtifactError as error:
            raise ArtifactError(f"{given} is an adapter, whose base model is not found: {error}") from error
        if base.is_adapter:
            raise ConversionError(f"the base model of {given}, {name}, is an adapter too; merge that one first")
        return replace(repository, base=base)

    @staticmethod
    def _at(given: str) -> "Repository":
        """Find one place. A model on the hub is pinned to a commit, so that its files agree."""
        if os.path.isdir(folder := os.path.expanduser(given)):
            repository = Repository(folder, None)
        else:
            name, _, revision = given.partition("@")
            repository = Repository(name, revision or "main")
        if not (config := repository.file(CONFIG) or repository.file(ADAPTER_CONFIG)):
            raise ArtifactError(f"{given} is not a transformers model: no {CONFIG} is found for it")
        if repository.revision:
            repository = replace(repository, revision=config.parent.name)
        found = repository.present({name: name for name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS, MODULES)})
        if ADAPTER_CONFIG not in found and (stray := found.keys() & ADAPTER_WEIGHTS):
            raise ArtifactError(f"{given} holds an adapter's weights ({min(stray)}), but no {ADAPTER_CONFIG}")
        return replace(repository, is_adapter=ADAPTER_CONFIG in found)

    @property
    def alone(self) -> "Repository":
        """This place without its base model."""
        return replace(self, base=None)

    def own_weights(self) -> Path | None:
        """Return the file of the weights that lie beside an adapter, or their index. Only a folder is searched."""
        return next(filter(None, map(self.alone.file, _WEIGHTS)), None) if self.revision is None else None

    def file(self, name: str) -> Path | None:
        """Return the path of one of the model's files, downloading it if need be, or None if there is no such file."""
        if name not in self._files:
            self._files[name] = self._look_up(name)
        return self._files[name] or (self.base.file(name) if self.base else None)

    def _look_up(self, name: str) -> Path | None:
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

    def parsed(self, name: str) -> Any:
        """Return the contents of a JSON file, or an empty object if there is no such file."""
        try:
            return json.loads(path.read_bytes()) if (path := self.file(name)) else {}
        except (OSError, ValueError) as error:
            raise ArtifactError(f"cannot read {name} of {self.name}: {error}") from error

    def settings(self, name: str) -> dict[str, Any]:
        """Return the object in a JSON file, or an empty one if there is no such file."""
        if not isinstance(parsed := self.parsed(name), dict):
            raise ArtifactError(f"{name} of {self.name} is not a JSON object")
        return parsed

    def present(self, roles: Mapping[str, str]) -> dict[str, Path]:
        """Look several files up at once, and return by role those that the model has."""
        with ThreadPoolExecutor(_MOST_REQUESTS) as threads:
            answers = {role: threads.submit(self.file, name) for role, name in roles.items()}
        if unknown := [roles[role] for role, one in answers.items() if isinstance(one.exception(), ArtifactError)]:
            warn(f"the hub does not say whether {self.name} has these, so they are left out: {', '.join(unknown)}")
            for place in filter(None, (self, self.base)):
                place._files.update({name: None for name in unknown if name not in place._files})
        return {role: path for role, name in roles.items() if (path := self.file(name))}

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
