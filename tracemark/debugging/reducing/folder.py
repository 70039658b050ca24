"""Writes the folder of a reduction. Its script is always the same, and reads all that varies from a JSON file."""

import json
import tempfile
from pathlib import Path
from typing import Any

from tracemark.debugging.cutting.faults import Deviation, Finding, NotFinite
from tracemark.debugging.cutting.graph import array_of
from tracemark.debugging.engines.engine import Engine
from tracemark.debugging.reducing.command import Command
from tracemark.debugging.reducing.graph_files import write_graph
from tracemark.debugging.reducing.reduction import SCRIPT, Reduction, readme
from tracemark.formats.bundle.folder_writer import new_folder
from tracemark.support.arrays import write_arrays
from tracemark.support.files import writing


def write_folder(result: Reduction, finding: Finding, runner: Engine | Command) -> None:
    recording, seen = finding.recording, finding.sighting
    with writing(result.folder), tempfile.TemporaryDirectory(prefix="tracemark-") as name:
        write_graph(recording.graph, scratch := Path(name))
        if isinstance(seen, Deviation):
            write_arrays(scratch / "expected.npy", {seen.tensor: array_of(recording.values[seen.tensor])})
        files = {path.name: path for path in scratch.iterdir()} | {SCRIPT: Path(__file__).with_name(SCRIPT)}
        if isinstance(runner, Engine):
            files["driver.py"] = runner.driver
        with new_folder(result.folder) as writer:
            for target, source in files.items():
                writer.copy(target, "", source)
            writer.write("fault.json", "", json.dumps(_description(result, finding, runner), indent=2).encode() + b"\n")
            writer.write("README.txt", "", readme(result).encode())


def _description(result: Reduction, finding: Finding, runner: Engine | Command) -> dict[str, Any]:
    seen = finding.sighting
    told = {key: getattr(result, key) for key in ("fault", "engine", "symptom", "real_inputs", "real_weights")}
    if isinstance(runner, Command):
        return told | {"command": runner.words, "files": runner.local_files}
    told |= {"device": runner.device, "threads": runner.threads, "outputs": finding.recording.graph.outputs}
    if isinstance(seen, Deviation):
        limits = seen.tolerance
        told |= {"tensor": seen.tensor, "tolerance": limits.limit, "atol": limits.atol, "averaged": limits.is_averaged}
    elif isinstance(finding.fault, NotFinite):
        told |= {"tensor": seen.tensor, "index": seen.index}
    return told
