"""Loads a .pt2 file without running code that it names, and says what to do with a file that is no such program."""

import importlib
import io
import json
import os
import re
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import PurePosixPath
from typing import IO, Any, BinaryIO

import torch
from torch.export import ExportedProgram
from torch.export.pt2_archive import constants

from tracemark.checkpoints.pickles import SavedTensor
from tracemark.checkpoints.readers import torch_save
from tracemark.checkpoints.spans import memory_span
from tracemark.converter.capture.saved_code import NamesCode, check_program, is_quotable
from tracemark.converter.fx.torch_private import PT2ArchiveReader, parse_saved_graph, read_saved_tensors, serialize
from tracemark.errors import ArtifactError
from tracemark.support.file_kinds import FileKind, file_kind
from tracemark.support.files import PathLike, path_text, reading

_FACTORY = "write a function that returns (module, args), and give it as file.py:function"
_WEIGHTS = f"a checkpoint, which has weights but no model; {_FACTORY}, with this file as --weights"
_MODULE = f"a pickled module; {_FACTORY}. It can get the module from torch.load"
_TORCHSCRIPT = f"TorchScript; for the module that torch.jit.load gives, {_FACTORY}"
_COMPILED = "an AOTInductor package, which is compiled already; give the .pt2 that torch.export.save writes"
_CONVERTED = "converted already; `tracemark run`, `inspect` and `{}` take it, and a model is what it was made from"
_BY_SUFFIX = {
    ".py": "Python source; name the function in it that builds the model, as in file.py:function",
    ".npz": "a file of arrays, which is given as --inputs",
    ".npy": "an array, which is given as --inputs",
    ".onnx": f"an ONNX file, {_CONVERTED.format('engines')}",
    ".nemo": _WEIGHTS,
}
_PICKLE_SEARCHED = 1 << 20

_MODEL = "model"
_OLD_GRAPH = "serialized_exported_program.json"
_TENSOR = r"(weight|tensor)_\d+"
_DEVICE = re.compile(rb'\{"type": "(?P<type>\w+)", "index": (?P<index>null|\d+)\}')
_CPU = b'{"type": "cpu", "index": null}'
_UNREGISTERED = re.compile(r"Deserializing (?P<name>(?P<module>[\w.]+)\.\w+) in pytree .*?is not registered")
_UNRESOLVED = re.compile(r"failed to resolve (?P<name>\S+) to an operator")
_LIBRARY_OUTPUTS = re.compile(
    r"transformers\.(modeling_outputs|models\.\w+\.modeling_\w+)|diffusers\.models(\.[a-z]\w*)+"
)
"""The modules that may be imported for the class of a model's output, since importing them only defines classes."""
_PLAIN_DATA = re.compile(
    r"torch\._utils\._rebuild_\w+|torch\._export\.serde\.serialize\._reconstruct_fake_tensor|torch\.(Tensor|device)"
    r"|torch\.serialization\._get_layout|(builtins|__builtin__)\.(complex|dict|list|set)"
)
"""What the pickle of ordinary examples can name, beyond what the restricted reader builds."""


def load(path: PathLike, *, trust_code: bool = False) -> ExportedProgram:
    """Load the `.pt2` file that `torch.export.save` wrote at `path`, without running code that the file names.

    `torch.export.load` runs whatever a file says. Here, a file that needs more than torch's operators and plain data is
    refused with an `ArtifactError`, unless `trust_code` allows that code to run. A program for a device that this
    machine lacks is loaded for the CPU. Give the result to `Converter.add_exported_program`.
    """
    if not os.path.isfile(path := path_text(path)):
        fault = f"{path} is a folder" if os.path.isdir(path) else f"there is no file {path}"
        raise ArtifactError(f"{fault}; a model is a .pt2 file, module:function or hf:NAME")
    with reading(path) as file:
        try:
            if not (mistake := describe_wrong_file(file, path)):
                return _load(file, trust_code)
        except NamesCode as error:
            advice = "if you trust the file, allow that with --trust-code or trust_code=True"
            raise ArtifactError(f"loading {path} could run code, as {error}; {advice}") from None
        except Exception as error:
            raise ArtifactError(f"torch {torch.__version__} cannot load {path}: {_explained(error)}") from error
    raise ArtifactError(f"{path} is not a program saved by torch.export.save: it is {mistake}")


@dataclass(frozen=True, slots=True)
class _Contents:
    """An archive's members. The graph is JSON, the examples a pickle, and the tensors are read when they are needed."""

    graph: bytes
    examples: bytes
    tensors: Callable[[], tuple[Any, Any]]
    """The state dict and the constants. In older formats each is one pickle."""


def _load(file: IO[bytes], trust_code: bool) -> ExportedProgram:
    """Take the steps of `torch.export.load`, except for loading the compiled libraries of an AOTInductor package."""
    contents = _open(file, trust_code)
    program = parse_saved_graph(_for_this_machine(contents.graph))
    if not trust_code:
        check_program(program)
    examples = _examples(contents.examples, trust_code)
    state, lifted = (
        _unpickled(one, "its weights", trust_code) if isinstance(one, bytes) else one for one in contents.tensors()
    )
    # The restricted reader gives plain tensors.
    for spec in program.graph_module.signature.input_specs:
        if spec.type == "parameter" and type(tensor := state.get(spec.value.parameter_name)) is torch.Tensor:
            state[spec.value.parameter_name] = torch.nn.Parameter(tensor, requires_grad=False)
    imported: set[str] = set()
    while True:
        try:
            return serialize.ExportedProgramDeserializer().deserialize(program, state, lifted, examples)
        except NotImplementedError as error:
            # The class of an input or an output registers itself when it is imported.
            if not (found := _UNREGISTERED.search(str(error))) or found["module"] in imported:
                raise
            if not trust_code and not _LIBRARY_OUTPUTS.fullmatch(found["module"]):
                raise NamesCode(f"{found['module']} must be imported for the class {found['name']}") from None
            imported.add(found["module"])
            try:
                importlib.import_module(found["module"])
            except ImportError:
                raise error from None


def _open(file: IO[bytes], trust_code: bool) -> _Contents:
    with zipfile.ZipFile(file) as archive:
        if _OLD_GRAPH in archive.namelist():
            # torch 2.7 and earlier pickled all the tensors.
            state, lifted, examples = (
                archive.read(f"serialized_{name}.pt") for name in ("state_dict", "constants", "example_inputs")
            )
            return _Contents(archive.read(_OLD_GRAPH), examples, lambda: (state, lifted))
    file.seek(0)
    reader = _Reader(file, trust_code)
    stored = reader.archive_file.get_record
    if (version := stored(constants.ARCHIVE_VERSION_PATH).decode()) != constants.ARCHIVE_VERSION_VALUE:
        raise ValueError(f"its archive is of version {version!r:.20}, not {constants.ARCHIVE_VERSION_VALUE}")
    return _Contents(
        stored(constants.MODELS_FILENAME_FORMAT.format(_MODEL)),
        stored(constants.SAMPLE_INPUTS_FILENAME_FORMAT.format(_MODEL)),
        lambda: read_saved_tensors(reader, _MODEL),
    )


class _Reader(PT2ArchiveReader):
    """Hands torch the members of an archive. torch asks for a list of tensors as text, and then for their bytes."""

    def __init__(self, file: IO[bytes], trust_code: bool) -> None:
        self._trust_code = trust_code
        self._raw: set[str] = set()
        """The members that the last list gives only as raw memory, which torch therefore does not unpickle."""
        super().__init__(file)

    def read_string(self, name: str) -> str:
        text = _for_this_machine(self.archive_file.get_record(name)).decode()
        if name.endswith("_config.json"):
            folder, listed = name.rpartition("/")[0] + "/", json.loads(text)["config"].values()
            raw = {folder + one["path_name"] for one in listed if re.fullmatch(_TENSOR, one["path_name"])}
            self._raw = raw - {os.path.join(folder, one["path_name"]) for one in listed if one["use_pickle"]}
        return text

    def read_bytes(self, name: str) -> bytes:
        if self._trust_code or name in self._raw:
            return super().read_bytes(name)
        if not (name.endswith(".pt") or re.search(f"/{_TENSOR}$", name)):
            raise NamesCode(f"{name} is a pickled object")
        # torch gets a pickle that was written here, of what the restricted reader found.
        torch.save(_unpickled(super().read_bytes(name), name, trust_code=False), rewritten := io.BytesIO())
        return rewritten.getvalue()


def _examples(pickled: bytes, trust_code: bool) -> Any:
    """Return the example inputs, or None where they are of a kind that is not built here, as meta tensors are."""
    try:
        return _unpickled(pickled, "its example inputs", trust_code) or None
    except _NotBuilt:
        return None


class _NotBuilt(NamesCode):
    """The pickle names nothing but torch's own kinds of data, of which the restricted reader builds only some."""


def _unpickled(pickled: bytes, holding: str, trust_code: bool) -> Any:
    if not pickled:
        return {}
    try:
        return _read_restricted(pickled, holding)
    except NamesCode as error:
        # torch can rebuild a fake tensor only in the middle of deserialising a graph.
        if not trust_code or (isinstance(error, _NotBuilt) and b"_reconstruct_fake_tensor" in pickled):
            raise
    return torch.load(io.BytesIO(pickled), "cpu", weights_only=False)


def _read_restricted(pickled: bytes, holding: str) -> Any:
    if not torch_save.is_torch_save(span := memory_span(pickled, f"the pickle of {holding}")):
        raise NamesCode(f"the pickle of {holding} is not one that torch.save wrote")
    saved = torch_save.load(span)
    if foreign := [name for name in saved.unbuilt if not _PLAIN_DATA.fullmatch(name)]:
        raise NamesCode(f"the pickle of {holding} names {foreign[0]:.200}")

    @cache
    def storage(key: str) -> torch.UntypedStorage:
        return torch.UntypedStorage.from_buffer(saved.storage(key, holding).read(), dtype=torch.uint8)

    tensors: dict[int, torch.Tensor] = {}

    def built(value: Any) -> Any:
        """Build a value's tensors, so that those which were one, or shared memory, stay so."""
        match value:
            case SavedTensor(key, dtype, shape, strides, offset):
                saved.block(value, holding)  # checks that it lies inside its storage
                view = torch.empty(0, dtype=dtype, device="cpu").set_(storage(key), offset, shape, strides)
                return tensors.setdefault(id(value), view)
            case dict():
                return {built(key): built(item) for key, item in value.items()}
            case list() | tuple():
                return (list if isinstance(value, list) else tuple)(map(built, value))
            case str() if is_quotable(value):
                return value
            case None | int() | float() | bytes() | torch.dtype():
                return value
        raise _NotBuilt(f"the pickle of {holding} holds a {getattr(value, 'kind', type(value).__name__)}")

    return built(saved.root)


def _explained(error: Exception) -> str:
    """Describe the root cause of a failure, which torch wraps in one that quotes the node and a whole traceback."""
    while isinstance(error.__cause__, Exception) and not isinstance(error, ArtifactError):
        error = error.__cause__
    if found := _UNREGISTERED.search(str(error)) or _UNRESOLVED.search(str(error)):
        return (
            f"{found['name']} is not registered; write a function that imports what defines it and returns "
            "tracemark.load(path), and give it as file.py:function"
        )
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _for_this_machine(text: bytes) -> bytes:
    """Return the JSON with the CPU in place of absent devices. torch has no `map_location` for it."""
    if all(_is_present(*device) for device in set(_DEVICE.findall(text))):
        return text
    return _DEVICE.sub(lambda device: device[0] if device["type"] == b"meta" else _CPU, text)


def _is_present(kind: bytes, index: bytes) -> bool:
    if kind in (b"cpu", b"meta"):
        return True
    present = torch.accelerator.current_accelerator(check_available=True)
    is_of_kind = present is not None and present.type == kind.decode()
    return is_of_kind and (index == b"null" or int(index) < torch.accelerator.device_count())


def describe_wrong_file(file: BinaryIO, name: str) -> str | None:
    """Say what the file is, in words to follow "it is", or return None for a saved program. Nothing in it is run."""
    head = file.read(_PICKLE_SEARCHED)
    if not head:
        return "empty"
    if (kind := file_kind(head)) is FileKind.LFS_POINTER:
        return "a Git LFS pointer; fetch the file with `git lfs pull`"
    if kind is FileKind.ASSET:
        return f"a Tracemark asset, {_CONVERTED.format('verify')}"
    if head.startswith(b"PK"):
        try:
            with zipfile.ZipFile(file) as archive:
                return _archive_mistake(archive, name)
        except zipfile.BadZipFile:
            return "cut short or damaged"
    if head[8:10] == b'{"':
        return _WEIGHTS
    if head[0] == 0x80 and b"torch" in head:
        return _pickle_mistake(head)
    return _by_suffix(name)


def describe_wrong_object(given: object) -> str:
    """Return advice to end an error with, for an object that was given as a model. It is empty if there is none."""
    if isinstance(given, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        return "; use add_pytorch_module for TorchScript"
    if isinstance(given, Mapping):
        return "; a state dict has weights but no model, so build the module and give the dict to load_state_dict"
    if isinstance(given, str | os.PathLike):
        return "; load a .pt2 file with tracemark.load, and give the result to add_exported_program"
    if isinstance(given, torch.export.ExportedProgram):
        return "; it is exported already, so use add_exported_program"
    return "; use add_pytorch_module for a module" if isinstance(given, torch.nn.Module) else ""


def _archive_mistake(archive: zipfile.ZipFile, name: str) -> str | None:
    # torch puts all under one folder, except in the exports of 2.7 and before.
    members = {member.partition("/")[2] or member: member for member in archive.namelist()}
    if "serialized_exported_program.json" in members or any(one.startswith("models/") for one in members):
        return None
    if any(one.startswith("data/aotinductor/") for one in members):
        return _COMPILED
    if "constants.pkl" in members:
        return _TORCHSCRIPT
    if "data.pkl" in members:
        with archive.open(members["data.pkl"]) as pickled:
            return _pickle_mistake(pickled.read(_PICKLE_SEARCHED))
    return _by_suffix(name)


def _pickle_mistake(pickled: bytes) -> str:
    return _MODULE if b"_forward_pre_hooks" in pickled else _WEIGHTS


def _by_suffix(name: str) -> str:
    return _BY_SUFFIX.get(PurePosixPath(name).suffix.lower(), "a file of some other kind")
