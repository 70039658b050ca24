import pickle
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers.checkpoints import assert_holds, whole_tensors
from tracemark import ArtifactError
from tracemark.checkpoints import open_checkpoint
from tracemark.checkpoints.tensors import tiling_fault


@pytest.fixture
def folder(two_ranks, tmp_path):
    return shutil.copytree(two_ranks / "together", tmp_path / "copy")


def edit_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def test_uneven_shards_are_reassembled(two_ranks):
    checkpoint = open_checkpoint(two_ranks / "together")
    assert_holds(checkpoint, whole_tensors())
    assert [shard.sizes for shard in checkpoint.info("model.columns").shards] == [(4, 4), (4, 3)]
    assert dict(checkpoint.extras) == {"step": 12}


def test_shards_in_safetensors_form_are_read(two_ranks, tmp_path):
    checkpoint = open_checkpoint(two_ranks / "safetensors")
    assert_holds(checkpoint, whole_tensors())
    assert dict(checkpoint.extras) == {"step": 12}
    shard = shutil.copytree(two_ranks / "safetensors", tmp_path / "copy") / "__1_0.distcp"
    shard.write_bytes(shard.read_bytes()[:-4])
    with pytest.raises(ArtifactError, match=r"__1_0\.distcp is cut short"):
        open_checkpoint(shard.parent)


def test_a_newer_version_is_named(folder):
    edit_metadata(folder, lambda metadata: setattr(metadata, "version", "2.0.0"))
    with pytest.raises(ArtifactError, match=r"\.metadata has format version 2, .*upgrade"):
        open_checkpoint(folder)


def test_the_nested_structure_is_rebuilt(two_ranks):
    nested = open_checkpoint(two_ranks / "together").nested()
    assert set(nested["model"]) == {"rows", "columns", "layers.1.one_row", "layers.10.copied", "scalar"}
    (moment,) = nested["optimizer"]["moments"]
    assert (nested["step"], moment.equal(whole_tensors()["optimizer.moments.0"])) == (12, True)


@pytest.mark.parametrize(
    ("keys", "selected"),
    [
        (["model.layers.1"], ["model.layers.1.one_row"]),
        (["optimizer", "model.rows"], ["model.rows", "optimizer.moments.0"]),
        ("model.scalar", ["model.scalar"]),
        (["mod", "model.row", "rows"], []),
        ([], []),
    ],
)
def test_keys_match_whole_components(two_ranks, keys, selected):
    assert sorted(open_checkpoint(two_ranks / "together", keys)) == selected


def test_keys_match_through_nested_paths(folder):
    edit_metadata(folder, lambda metadata: metadata.planner_data.update({"model.rows": ("teacher", "table")}))
    assert list(open_checkpoint(folder, ["teacher"])) == ["model.rows"]


def test_ranks_that_saved_apart_must_agree_on_replicas(two_ranks):
    checkpoint = open_checkpoint(two_ranks / "apart")
    assert_holds(checkpoint.drop("seed"), whole_tensors())
    with pytest.raises(ArtifactError, match=r"the copies of 'seed' in .*__0_0\.distcp and .*__1_0\.distcp differ"):
        checkpoint["seed"]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_without_metadata_is_named(two_ranks, tmp_path, rank):
    folder = shutil.copytree(two_ranks / "apart", tmp_path / "copy")
    (folder / f"__{rank}.metadata").unlink()
    with pytest.raises(ArtifactError, match=rf"lacks the file __{rank}\.metadata"):
        open_checkpoint(folder)


def test_missing_and_truncated_files_are_named(folder):
    shard = folder / "__1_0.distcp"
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(ArtifactError, match=r"__1_0\.distcp is cut short: '\w+"):
        open_checkpoint(folder)
    shard.unlink()
    with pytest.raises(ArtifactError, match=r"lacks the file __1_0\.distcp, which holds 'model\.rows'"):
        open_checkpoint(folder, ["model.rows"])
    assert list(open_checkpoint(folder, ["model.layers.1"])) == ["model.layers.1.one_row"]
    (folder / ".metadata").unlink()
    with pytest.raises(ArtifactError, match=r"lacks the file \.metadata"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda chunks: chunks.pop(), r"leave a gap at \[3, 0\]"),
        (lambda chunks: chunks.append(chunks[0]), r"overlap at \[0, 0\]"),
        (lambda chunks: setattr(chunks[1], "offsets", torch.Size([2, 0])), r"overlap at \[2, 0\]"),
        (lambda chunks: setattr(chunks[1], "offsets", torch.Size([4, 0])), "do not fit its shape"),
    ],
)
def test_shards_must_cover_a_tensor_once(folder, change, message):
    edit_metadata(folder, lambda metadata: change(metadata.state_dict_metadata["model.rows"].chunks))
    with pytest.raises(ArtifactError, match=rf"the shards of 'model\.rows' in .* {message}"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"relative_path": "../__0_0.distcp"}, "outside the checkpoint"),
        ({"transform_descriptors": ["stream.zstd/1"]}, "stream.zstd/1"),
        ({"offset": 0}, r"\.distcp"),
    ],
)
def test_a_shard_must_be_where_and_what_the_metadata_says(folder, fields, message):
    edit_metadata(folder, lambda metadata: [vars(place).update(fields) for place in metadata.storage_data.values()])
    with pytest.raises(ArtifactError, match=message):
        dict(open_checkpoint(folder))


@st.composite
def tilings(draw):
    """A shape cut into boxes at random, of which one may then be dropped, repeated or moved."""
    shape = tuple(draw(st.lists(st.integers(1, 5), min_size=1, max_size=3)))
    boxes = [(np.zeros(len(shape), int), np.array(shape))]
    for _ in range(draw(st.integers(0, 6))):
        offsets, sizes = boxes.pop(draw(st.integers(0, len(boxes) - 1)))
        step = np.eye(len(shape), dtype=int)[draw(st.integers(0, len(shape) - 1))]
        rest = draw(st.integers(0, int(sizes @ step) - 1))
        boxes.append((offsets, sizes - rest * step))
        if rest:
            boxes.append((offsets + (sizes @ step - rest) * step, np.where(step, rest, sizes)))
    offsets, sizes = boxes.pop()
    boxes += draw(st.lists(st.sampled_from([(offsets, sizes), (offsets // 2, sizes)]), max_size=2))
    return shape, [(tuple(offsets.tolist()), tuple(sizes.tolist())) for offsets, sizes in boxes]


@given(tilings())
def test_the_check_of_coverage_agrees_with_counting(tiling):
    shape, boxes = tiling
    cover = np.zeros(shape, int)
    for offsets, sizes in boxes:
        cover[tuple(slice(low, low + size) for low, size in zip(offsets, sizes, strict=True))] += 1
    assert (tiling_fault(shape, boxes) is None) == (cover == 1).all()


def test_the_check_of_coverage_does_not_depend_on_the_size():
    assert tiling_fault((2**40, 2**40), [((0, 0), (2**40, 2**40 - 1))]) == f"leave a gap at [0, {2**40 - 1}]"
