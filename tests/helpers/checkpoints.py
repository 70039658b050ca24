"""What the tests of checkpoints share. Run as a script, it is one of two ranks that save a distributed checkpoint."""

import sys
import tarfile
from pathlib import Path

import torch

DATA = Path(__file__).parents[1] / "checkpoints" / "data"
"""Written by Megatron Core on two ranks, with `expected.safetensors` for what they hold."""
TORCH_DIST, ZARR = DATA / "megatron-0.16-torch-dist", DATA / "megatron-0.12-zarr"


def assert_holds(checkpoint, expected):
    assert set(checkpoint) == set(expected)
    for key, want in expected.items():
        info, got = checkpoint.info(key), checkpoint[key]
        assert (info.dtype, info.shape) == (got.dtype, got.shape) == (want.dtype, want.shape), key
        assert got.is_contiguous()
        assert got.reshape(-1).view(torch.uint8).equal(want.detach().flatten().clone().view(torch.uint8)), key


def pack(folder, path, mode="w", under="."):
    with tarfile.open(path, mode) as archive:
        for child in sorted(Path(folder).iterdir()):
            archive.add(child, f"{under}/{child.name}" if under else child.name)
    return path


def whole_tensors():
    def numbers(*shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape) + sum(shape)))

    return {
        "model.rows": numbers(5, 3),
        "model.columns": numbers(4, 7).bfloat16(),
        "model.layers.1.one_row": numbers(1, 6),
        "model.layers.10.copied": numbers(3),
        "model.scalar": numbers(),
        "optimizer.moments.0": numbers(9, 2),
    }


def save_from_rank(rank, folder):
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.filesystem import SerializationFormat
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    dist.init_process_group("gloo", init_method=(folder / "rendezvous").as_uri(), rank=rank, world_size=2)
    mesh, whole = init_device_mesh("cpu", (2,)), whole_tensors()

    def spread(key, placement):
        return distribute_tensor(whole[key], mesh, [placement])

    model = {
        "rows": spread("model.rows", Shard(0)),
        "columns": spread("model.columns", Shard(1)),
        "layers.1.one_row": spread("model.layers.1.one_row", Shard(0)),
        "layers.10.copied": spread("model.layers.10.copied", Replicate()),
        "scalar": whole["model.scalar"],
    }
    state = {"model": model, "optimizer": {"moments": [spread("optimizer.moments.0", Shard(0))]}, "step": 12}
    dcp.save(state, checkpoint_id=folder / "together")
    dcp.save(state | {"seed": torch.tensor([rank])}, checkpoint_id=folder / "apart", use_collectives=False)
    writer = dcp.FileSystemWriter(folder / "safetensors", serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save(state, storage_writer=writer)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    save_from_rank(int(sys.argv[1]), Path(sys.argv[2]))
