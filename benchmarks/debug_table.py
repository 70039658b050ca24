"""Bytes of debug information for each node of an ONNX file, beside the peer's. Both convert one tracemark.export."""

import onnx

import tracemark
from benchmarks.harness import convert, print_header, save_with_peer, workloads


def bytes_a_node(path):
    model = onnx.load(path, load_external_data=False)
    entries = [entry for entry in model.metadata_props if entry.key == "tracemark.debug_table"]
    entries += [entry for node in model.graph.node for entry in node.metadata_props]
    return sum(entry.ByteSize() for entry in entries) / len(model.graph.node)


def main():
    print_header("Model", "Bytes a node", "Peer")
    for name, workload, folder in workloads(__doc__, ("minilm", "smollm2")):
        program = workload.export(tracemark.export)
        convert(program).save_onnx(folder / "ours.onnx")
        save_with_peer(program, folder / "peer.onnx")
        print(f"| {name} | {bytes_a_node(folder / 'ours.onnx'):.0f} | {bytes_a_node(folder / 'peer.onnx'):.0f} |")


if __name__ == "__main__":
    main()
