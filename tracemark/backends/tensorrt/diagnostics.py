"""Tries a build in another process, and traces TensorRT's errors to the model's source."""

import json
import os
import re
import signal
import subprocess
import sys
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field

import onnx

from tracemark.backends.build import all_nodes
from tracemark.backends.tensorrt import build_worker
from tracemark.backends.tensorrt.graphs import first_nodes, with_inferred_types
from tracemark.debuginfo.locations import Refusal
from tracemark.debuginfo.node_names import op_ids_in
from tracemark.debuginfo.records import OperationRecord
from tracemark.errors import ConversionError

_NOISE = re.compile(
    r"^\S+: Error Code \d+: | In \S+ at /\S+:\d+| In operator\(\)|__op\d+_|\[\w+\.\w+:\d+: \w+\] |Invalid Node - \S*\s*"
)
_NO_DRIVER = re.compile(r"cudaError \d+|CUDA driver")
_NO_OPERATOR = re.compile(r"^false$|^creator && |^Assertion failed: creator")
_PARSER_ECHO = re.compile(r"^ModelImporter\.cpp:\d+: ")
_OF_THE_SETTINGS = re.compile(r"Cannot compile for target|insufficient (workspace|memory)|out of memory|profile", re.I)


@dataclass(slots=True)
class Attempt:
    """The outcome of one run of the builder."""

    stage: str = "setup"
    """The stage that the build reached: "setup", "parse", "build" or "done"."""
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    nodes: list[tuple[str, str]] = field(default_factory=list)
    """The parser's own errors, each as a node's name, which may be empty, and a message."""
    signal: str = ""
    """The name of the signal that ended the process, if one did."""

    @property
    def succeeded(self) -> bool:
        return self.stage == "done"


@dataclass(frozen=True, slots=True)
class Fault:
    """A node that TensorRT does not take. Only our own graphs have an `operation` for it."""

    node: str
    kind: str
    reason: str
    operation: OperationRecord | None

    def __str__(self) -> str:
        origins = self.operation.origins if self.operation else ()
        return f"{f'{origins[-1]}: ' if origins else ''}{self.kind} node {self.node!r}: {self.reason}"


def attempt_build(request: build_worker.Request, advance: Callable[[float], None]) -> Attempt:
    """Run `build_worker` on one model in a process of its own, and collect what it reports."""
    result, pipe = Attempt(), subprocess.PIPE
    command = [sys.executable, "-P", build_worker.__file__]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True) as process:
        assert process.stdin and process.stdout
        try:
            with suppress(BrokenPipeError), process.stdin:
                json.dump(asdict(request), process.stdin)
            for line in process.stdout:
                # A crash can cut the last line short.
                if line.endswith("]\n"):
                    _record_event(result, advance, *json.loads(line))
        except BaseException:
            process.kill()
            raise
    if process.returncode < 0:
        result.signal = signal.Signals(-process.returncode).name
    return result


def build_error(name: str, reason: str = "", faults: Sequence[Fault] = ()) -> ConversionError:
    """Make the error for a build that gave no plan. Without `faults`, the cause is not in any one node."""
    listing = "".join(f"\n  {fault}" for fault in faults)
    error = ConversionError(f"TensorRT cannot build {name}:{listing or f' {reason}'}")
    error.refusals = tuple(
        Refusal(fault.operation.origins[-1], f"TensorRT refuses its {fault.kind} node: {fault.reason}")
        for fault in faults
        if fault.operation and fault.operation.origins
    )
    return error


class Diagnosis:
    """A translator from TensorRT's messages about one graph to that graph's nodes and source lines."""

    def __init__(self, name: str, model: onnx.ModelProto, operations: Sequence[OperationRecord]) -> None:
        self._name = name
        self._model = model
        self._nodes = {node.name: node for node in all_nodes(model) if node.name}
        self._operations = {operation.name: operation for operation in operations}
        self._names = {operation.op_id: operation.name for operation in operations}

    def error(self, failed: Attempt, retry: Callable[[onnx.ModelProto], Attempt]) -> ConversionError:
        """Make the error for a failed build. `retry` builds another model with the same settings."""
        reason = _reason(failed)
        if named := [(name, message) for name, message in failed.nodes if name in self._nodes]:
            reasons = {name: reason if _NO_DRIVER.search(message) else _readable(message) for name, message in named}
            return build_error(self._name, faults=[self.fault(self._nodes[name], why) for name, why in reasons.items()])
        if failed.stage == "setup" and any("cuda" in message.lower() for message in failed.errors):
            return build_error(self._name, f"{_readable(failed.errors[0])} (only tensorrt_rtx builds without a GPU)")
        if failed.stage == "setup" or failed.signal == "SIGKILL" or _OF_THE_SETTINGS.search(reason):
            return build_error(self._name, self.located(next(iter(failed.errors), reason)))
        node = self._only_node_in(" ".join(failed.errors[:1])) or self._first_failing(retry)
        return build_error(self._name, reason, [self.fault(node, reason)] if node else [])

    def located(self, message: str) -> str:
        node = self._only_node_in(message)
        return str(self.fault(node, _readable(message))) if node else _readable(message)

    def fault(self, node: onnx.NodeProto, reason: str) -> Fault:
        return Fault(node.name or node.output[0], node.op_type, reason, self._operations.get(node.name))

    def _only_node_in(self, message: str) -> onnx.NodeProto | None:
        """Return the one node that a message names. A fused layer's name has its two ends, and so blames neither."""
        names = {self._names.get(op_id) for op_id in op_ids_in(message)} or set(re.findall(r"[\w/.]+", message))
        nodes = [node for name, node in self._nodes.items() if name in names]
        return nodes[0] if len(nodes) == 1 and "ForeignNode" not in message else None

    def _first_failing(self, retry: Callable[[onnx.ModelProto], Attempt]) -> onnx.NodeProto | None:
        """Bisect for the shortest start of the graph that fails to build, and return its last node."""
        typed = self._model if self._operations else with_inferred_types(self._model)
        nodes = typed.graph.node

        def fails(last: int) -> bool:
            head = first_nodes(typed, last + 1)
            return bool(head.graph.output) and not retry(head).succeeded

        # Without the types of its inner tensors a graph cannot be cut, and its last node would get the blame.
        can_tell = nodes and (len(nodes) == 1 or typed.graph.value_info or self._operations)
        return nodes[bisect_left(range(len(nodes) - 1), True, key=fails)] if can_tell else None


def _record_event(result: Attempt, advance: Callable[[float], None], kind: str, value: object) -> None:
    match kind, value:
        case "stage", str(stage):
            result.stage = stage
        case "progress", float(share):
            advance(share)
        case "node", [str(name), str(message)]:
            result.nodes.append((name, message))
        case "errno", int(code):
            raise OSError(code, os.strerror(code))
        case _:
            (result.warnings if kind == "warning" else result.errors).append(str(value))


def _reason(failed: Attempt) -> str:
    if failed.signal:
        return f"the builder ended with {failed.signal}" + ", perhaps for want of memory" * (failed.signal == "SIGKILL")
    # Without a GPU, the parser may blame the driver, and only the log has the cause.
    messages = [
        *(message for _, message in failed.nodes),
        *(one for one in failed.errors if not _PARSER_ECHO.match(one)),
    ]
    telling = [message for message in messages if not _NO_DRIVER.search(message)] or messages
    return _readable(telling[0]) if telling else "the builder gave no reason"


def _readable(message: str) -> str:
    """Remove the places in TensorRT's own source from a message, and explain the parser's bare "false"."""
    if _NO_OPERATOR.match(message):
        return "there is neither an operator nor a plugin for it"
    return " ".join(_NOISE.sub("", _NOISE.sub("", message)).split())
