"""Builds one ONNX graph, ours or anyone's, into a TensorRT engine, and writes an engine into a folder."""

import hashlib
import sys
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import onnx

from tracemark.backends.build import Part, all_nodes
from tracemark.backends.tensorrt.build_worker import Request
from tracemark.backends.tensorrt.diagnostics import Attempt, Diagnosis, attempt_build, build_error
from tracemark.backends.tensorrt.graphs import check_precision, check_quantization, held_precisions, tensor_types
from tracemark.backends.tensorrt.profiles import Profile
from tracemark.backends.tensorrt.settings import Settings
from tracemark.backends.writers.onnx import DataFile
from tracemark.debuginfo.node_names import network_name, op_label
from tracemark.debuginfo.records import OperationRecord
from tracemark.errors import NO_FLOAT64, ArtifactError, UsageError, warn
from tracemark.formats.bundle.folder_writer import FolderWriter
from tracemark.formats.bundle.manifest import ENGINE, SYMBOLS, ListedPart
from tracemark.formats.debug_table import BUILD_ID_DIGITS, DebugTable, encode_debug_table
from tracemark.runtime.tensorrt.library import RTX, import_tensorrt
from tracemark.signatures.signature import Signature
from tracemark.support.terminal import progress
from tracemark.version import VERSION

_OLDEST_DEFAULT_CAPABILITY = 80
_OLDEST_CAPABILITY = {"bf16": 80, "fp8": 89, "fp4": 120}
_BAD_PROFILE = "not self-consistent"


@dataclass(frozen=True, slots=True)
class Engine:
    plan: bytes
    symbols: DebugTable
    """The part's debug table, with the plan's build id and digest."""
    settings: dict[str, Any]
    """The settings of the build, as JSON: the library, the GPUs, the precisions, TF32 and the profile."""

    @property
    def config(self) -> dict[str, Any]:
        """The build id and the settings, as a manifest or an asset records them."""
        return {"build_id": self.symbols.build_id, **self.settings}


def build_engine(part: Part, profile: Profile, settings: Settings, table: DebugTable | None = None) -> Engine:
    """Build a part's engine, or raise `ConversionError`. `table` holds the part's debug record, if it has one."""
    name, table = part.signature.name, table or DebugTable()
    operations = [operation for record in table.records for operation in record.operations]
    diagnosis = Diagnosis(name, part.proto, operations)
    check_quantization(part)
    check_precision(settings.precision, held_precisions([part]), name)
    if not settings.narrow_float64:
        _refuse_float64(part, diagnosis)
    recorded, build_id = _recorded_settings(part, profile, settings), build_id_of(part, profile, settings, table)
    try:
        with tempfile.TemporaryDirectory(prefix="tracemark-") as scratch:
            request = _request(Path(scratch), recorded, build_id, profile, operations)
            plan = _build(name, _with_weights_in(Path(scratch), part), request, operations)
    except OSError as error:
        raise ArtifactError(f"cannot build {name} in {tempfile.gettempdir()}: {error.strerror}") from error
    return Engine(plan, replace(table, build_id=build_id, plan_sha256=hashlib.sha256(plan).hexdigest()), recorded)


def write_engine(writer: FolderWriter, stem: str, signature: Signature, engine: Engine, symbols: bool) -> ListedPart:
    """Write the plan, and with `symbols` its debug table, and return their entry for the folder's manifest."""
    files = {ENGINE: writer.write(f"{stem}.{ENGINE}", ENGINE, engine.plan)}
    if symbols:
        files[SYMBOLS] = writer.write(f"{stem}.{SYMBOLS}", SYMBOLS, encode_debug_table(engine.symbols))
    return ListedPart(signature.name, files, signature, engine.config)


def build_id_of(part: Part, profile: Profile, settings: Settings, table: DebugTable) -> str:
    """Return the build id: a digest of all that goes into the plan and its records."""
    digest = hashlib.sha256(repr((VERSION, _recorded_settings(part, profile, settings))).encode())
    digest.update(encode_debug_table(table))
    digest.update(part.proto.SerializeToString())
    for name, weight in part.weights.items():
        digest.update(weight.header(name).SerializeToString())
        digest.update(weight.read())
    return digest.hexdigest()[:BUILD_ID_DIGITS]


def _recorded_settings(part: Part, profile: Profile, settings: Settings) -> dict[str, Any]:
    library, held = import_tensorrt(settings.library), held_precisions([part])
    return {
        "library": library.__name__,
        "version": library.__version__,
        "compute_capabilities": _capabilities(library, settings.compute_capabilities, held),
        "workspace": settings.workspace,
        "tf32": settings.tf32,
        "narrow_float64": settings.narrow_float64,
        "precisions": list(held),
        "profile": profile.as_json(),
    }


def _capabilities(library: Any, wanted: Sequence[int], held: Collection[str]) -> list[int]:
    if library.__name__ != RTX:
        if wanted:
            raise UsageError(f"tensorrt builds for the GPU in this machine; only {RTX} takes compute capabilities")
        return []
    known = sorted(int(name[2:]) for name in library.ComputeCapability.__members__ if name.startswith("SM"))
    oldest, precision = max(((_OLDEST_CAPABILITY.get(one, 0), one) for one in held), default=(0, ""))
    for capability in wanted:
        if capability not in known:
            choices = ", ".join(map(str, known))
            raise UsageError(
                f"{RTX} cannot build for the compute capability {capability}; choose from: {choices}. For another GPU, "
                "such as an H100, build on that GPU with the package tensorrt (--library tensorrt)"
            )
        if capability < oldest:
            raise UsageError(f"the graph holds {precision}, which needs compute capability {oldest}, not {capability}")
    return list(wanted) or [one for one in known if one >= max(oldest, _OLDEST_DEFAULT_CAPABILITY)]


def _refuse_float64(part: Part, diagnosis: Diagnosis) -> None:
    doubles = {name for name, dtype in tensor_types(part).items() if dtype == onnx.TensorProto.DOUBLE}
    users = (node for node in all_nodes(part.proto) if not doubles.isdisjoint((*node.input, *node.output)))
    if doubles:
        faults = [diagnosis.fault(node, NO_FLOAT64) for node in islice(users, 1)]
        raise build_error(part.signature.name, f"{min(doubles)!r} is float64. {NO_FLOAT64}", faults)


def _request(
    scratch: Path, recorded: dict[str, Any], build_id: str, profile: Profile, operations: Sequence[OperationRecord]
) -> Request:
    return Request(
        library=recorded["library"],
        search_path=list(map(str, sys.path)),
        model=str(scratch / "model.onnx"),
        plan=str(scratch / "plan"),
        network_name=network_name(build_id),
        labels={name: op_label(operation.op_id) for operation in operations for name in operation.outputs},
        shapes=dict(profile.shapes),
        values=dict(profile.values),
        compute_capabilities=recorded["compute_capabilities"],
        workspace=recorded["workspace"],
        tf32=recorded["tf32"],
    )


def _with_weights_in(scratch: Path, part: Part) -> onnx.ModelProto:
    with (scratch / "weights").open("wb") as file:
        model = part.with_weights_at(DataFile(file, "weights").place)
    for node in all_nodes(model):
        # Otherwise attention builds only in the types and sizes that have a fused kernel.
        if node.op_type == "Attention" and all(one.name != "TRT_decomposable" for one in node.attribute):
            node.attribute.append(onnx.helper.make_attribute("TRT_decomposable", 1))
    return model


def _build(name: str, model: onnx.ModelProto, request: Request, operations: Sequence[OperationRecord]) -> bytes:
    def run(graph: onnx.ModelProto, description: str = f"Looking for the fault in {name}") -> Attempt:
        Path(request.model).write_bytes(graph.SerializeToString())
        with progress(description, 1.0) as advance:
            return attempt_build(request, advance)

    result, diagnosis = run(model, f"Building {name}"), Diagnosis(name, model, operations)
    if not result.succeeded:
        raise diagnosis.error(result, run)
    for message in dict.fromkeys(one for one in result.warnings if _BAD_PROFILE in one):
        warn(f"the engine {name} will not run at every shape of its profile: {diagnosis.located(message)}")
    return Path(request.plan).read_bytes()
