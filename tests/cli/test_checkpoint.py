import json

import torch
from safetensors.torch import load_file

from tests.helpers.checkpoints import DATA, TORCH_DIST, ZARR

EMBEDDING = "model.embedding.word_embeddings.weight"


def test_the_listing_has_types_and_shards(tracemark):
    status, printed = tracemark("checkpoint", ZARR, "--key", "model.embedding", "--key", "iteration", "--shards")
    assert (status, printed.splitlines()) == (
        0,
        [
            f"{EMBEDDING}  bfloat16[16, 8]  2 shards",
            f"  [0:8, 0:8]  {ZARR / EMBEDDING / '0.0'}",
            f"  [8:16, 0:8]  {ZARR / EMBEDDING / '1.0'}",
            "extras: iteration",
            "zarr: 1 tensor, 256 bytes",
        ],
    )


def test_the_listing_as_json(tracemark):
    report = json.loads(tracemark("checkpoint", TORCH_DIST, "--json")[1])
    (tensor,) = (one for one in report["tensors"] if one["key"] == EMBEDDING)
    assert (report["format"], len(report["tensors"])) == ("torch_dist", 4)
    assert (tensor["dtype"], tensor["shape"], tensor["shards"][1]["offsets"]) == ("bfloat16", [16, 8], [8, 0])


def test_a_selection_is_written_as_safetensors(tracemark):
    assert tracemark("checkpoint", TORCH_DIST, "--key", "model.decoder", "-o", "out.safetensors")[0] == 0
    written, expected = load_file("out.safetensors"), load_file(DATA / "expected.safetensors")
    assert set(written) == set(expected) - {EMBEDDING}
    assert all(tensor.equal(expected[key]) for key, tensor in written.items())


def test_keys_are_dropped_and_renamed_as_for_a_conversion(tracemark):
    status, printed = tracemark("checkpoint", ZARR, "--drop", r"\.decoder\.", "--rename", "model.embedding=", "--json")
    assert (status, [one["key"] for one in json.loads(printed)["tensors"]]) == (0, ["word_embeddings.weight"])


def test_bad_input_and_bad_usage(tracemark, tmp_path):
    assert tracemark("checkpoint", "absent") == (1, "error: there is no file or folder absent\n")
    assert tracemark("checkpoint", ZARR, "--key", "mod", "-o", "out.safetensors")[0] == 1
    assert tracemark("checkpoint", ZARR, "-o", "out.pt")[0] == 2
    assert tracemark("checkpoint", "a.safetensors", "-o", "a.safetensors")[0] == 2
    assert not list(tmp_path.iterdir())


def test_keys_stay_text(tracemark):
    torch.save({"\x1b[2Jw": torch.ones(1)}, "m.pt")
    assert tracemark("checkpoint", "m.pt")[1].startswith("\\x1b[2Jw")
