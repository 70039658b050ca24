"""The nodes in a standard ONNX file, beside those of torch.onnx.export with its optimiser on.

Both get the same ExportedProgram. Nodes inside branches and loops count too, and weights do not. The pretrained
image models come a second time with a dynamic height and width. The peer takes two minutes for smollm2.
"""

import onnx
import torch
import torch.nn.functional as F

from benchmarks.harness import convert, print_header, save_with_peer, scratch_folders
from tests.helpers.models import DYNAMIC, MODELS, Workload
from tests.helpers.parity import onnx_nodes


class Thumbnail(torch.nn.Module):
    def forward(self, x):
        return F.interpolate(x, (224, 224), mode="bilinear", antialias=True)


def any_size(module):
    def images(batch, height, width):
        return (torch.randn(batch, 3, height, width),)

    return Workload(module, images, (dict.fromkeys((0, 2, 3), DYNAMIC),), (2, 252, 336), (1, 480, 640), [])


WORKLOADS = {
    **MODELS,
    "resnet50-any-size": lambda: any_size(MODELS["resnet50"]().module),
    "dinov2-any-size": lambda: any_size(MODELS["dinov2"]().module),
    "antialiased-resize": lambda: any_size(Thumbnail()),
}


def node_count(path):
    return sum(1 for _ in onnx_nodes(onnx.load(path, load_external_data=False).graph))


def main():
    print_header("Model", "Tracemark", "The peer", "Ratio")
    for name, folder in scratch_folders(__doc__, WORKLOADS):
        program = WORKLOADS[name]().export()
        convert(program).save_onnx(folder / "ours.onnx")
        save_with_peer(program, folder / "peer.onnx")
        ours, peer = node_count(folder / "ours.onnx"), node_count(folder / "peer.onnx")
        print(f"| {name} | {ours:,} | {peer:,} | {ours / peer:.2f} |", flush=True)


if __name__ == "__main__":
    main()
