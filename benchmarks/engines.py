"""Runs standard ONNX files in several engines, ours beside those of torch.onnx.export, and updates the manual's table.

`make engines` installs the two engines that need a folder of their own, and then runs this. It exits with 1 if our
file is not right where the peer's is. If models are named, only their rows are rewritten.
"""

import os
import re
import sys
from pathlib import Path

import numpy as np
import torch
from torchao.quantization import pt2e
from torchao.quantization.pt2e import quantize_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

from benchmarks.harness import convert, save_with_peer, scratch_folders
from tests.helpers.deployed_models import SMALL_MODELS, classifier
from tests.helpers.models import MODELS
from tests.helpers.onnx_engines import Apart, Web
from tests.helpers.parity import arrays
from tracemark import ExecutionError

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/reference/onnx-engines.md"
INSTALLS = Path(os.environ.get("ENGINES", ROOT / "build/engines"))
TABLE = re.compile(r"(?<=<!-- Written by `make engines`. -->\n\n)(\|.*\n)*")
TOLERANCE, INT8_TOLERANCE = 2e-3, 1e-2
"""Of the largest magnitude in an output. Integer kernels round a bias, which tips some codes."""

ENGINES = (
    ("ONNX Runtime", Apart("onnxruntime")),
    ("ONNX Runtime", Apart("onnxruntime", str(INSTALLS / "oldest/bin/python"))),
    ("`onnxruntime-web`", Web(INSTALLS / "node_modules")),
    ("OpenVINO", Apart("openvino")),
    ("OpenCV", Apart("opencv")),
    ("`onnx.reference`", Apart("reference")),
)


def quantized_classifier():
    workload = classifier()
    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    observed = quantize_pt2e.prepare_pt2e(workload.export().module(), quantizer)
    observed(*workload.inputs(*workload.example))
    quantized = quantize_pt2e.convert_pt2e(observed)
    pt2e.allow_exported_model_train_eval(quantized)
    workload.module = torch.nn.Sequential(quantized)  # whose own `eval` returns nothing
    return workload


# The peer takes minutes to convert smollm2.
WORKLOADS = {name: make for name, make in MODELS.items() if name != "smollm2"}
WORKLOADS |= {**SMALL_MODELS, "classifier-int8": quantized_classifier}


def verdict(engine, path, inputs, want, tolerance):
    try:
        got = engine.run(path, inputs)
    except (RuntimeError, ExecutionError) as error:
        print(f"{path.name} in {engine}: {' '.join(str(error).split())}", file=sys.stderr)
        return "fails"
    is_right = len(got) == len(want) and all(
        actual.shape == expected.shape and np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()
        for actual, expected in zip(got, want, strict=True)
    )
    return "right" if is_right else "**wrong**"


def verdicts(workload, folder, tolerance):
    """For each engine, the verdicts on our file and on the peer's."""
    # A padded batch of text, but only one image or sound, on which the slowest engines take long enough.
    sizes = workload.timed if len(workload.timed) == 1 else workload.others[-1]
    program, inputs = workload.export(), workload.inputs(*sizes)
    with torch.no_grad():
        want = arrays(workload.module(*inputs))
    paths = folder / "ours.onnx", folder / "peer.onnx"
    convert(program).save_onnx(paths[0])
    save_with_peer(program, paths[1])
    return [[verdict(engine, path, arrays(inputs), want, tolerance) for path in paths] for _, engine in ENGINES]


def row(*cells):
    return f"| {' | '.join(cells)} |\n"


def write_row(header, name, line):
    """Puts a model's row in the manual. The other rows stay, unless they are from other versions of the engines."""
    page = PAGE.read_text()
    table = TABLE.search(page)[0]
    kept = table.removeprefix(header).splitlines(keepends=True) if table.startswith(header) else []
    rows = {one.split()[1]: one for one in kept} | {name: line}
    PAGE.write_text(TABLE.sub(lambda _: header + "".join(rows.get(model, "") for model in WORKLOADS), page))


def main():
    titles, behind = [f"{title} {engine.version()}" for title, engine in ENGINES], []
    header = row("Model", *titles) + row(*["---"] * (len(titles) + 1))
    print(header, end="")
    for name, folder in scratch_folders(__doc__, WORKLOADS):
        pairs = verdicts(WORKLOADS[name](), folder, INT8_TOLERANCE if name.endswith("int8") else TOLERANCE)
        line = row(name, *map(" / ".join, pairs))
        print(line, end="", flush=True)
        write_row(header, name, line)
        behind += [f"{name} in {at}" for at, (ours, peer) in zip(titles, pairs, strict=True) if peer == "right" != ours]
    sys.exit(f"Behind the peer: {', '.join(behind)}" if behind else None)


if __name__ == "__main__":
    main()
