import pytest
import torch

from tests.helpers.checkpoints import TORCH_DIST, ZARR, assert_holds
from tracemark import UsageError
from tracemark.checkpoints import open_checkpoint

QKV, FC2 = "model.decoder.layers.self_attention.linear_qkv.weight", "model.decoder.layers.mlp.linear_fc2.weight"


@pytest.fixture(params=[TORCH_DIST, ZARR], ids=["torch_dist", "zarr"])
def checkpoint(request):
    return open_checkpoint(request.param)


def test_renaming(checkpoint, megatron_tensors):
    one = checkpoint.select("model.embedding")
    for renamed, key in [
        (one.rename_prefix("model.embedding", "body"), "body.word_embeddings.weight"),
        (one.rename_prefix("model.", ""), "embedding.word_embeddings.weight"),
        (one.rename_prefix("", "a").rename_prefix("a.mod", "b"), "a.model.embedding.word_embeddings.weight"),
        (one.rename_prefix(next(iter(one)), "table"), "table"),
        (one.rename(r"^.*\.word_(\w+)", r"\1"), "embeddings.weight"),
        (checkpoint.rename(lambda key: "table" if "word" in key else None), "table"),
    ]:
        assert_holds(renamed, {key: megatron_tensors["model.embedding.word_embeddings.weight"]})
    assert_holds(checkpoint, megatron_tensors)


def test_unstacking(checkpoint, megatron_tensors):
    expected = {key: tensor for key, tensor in megatron_tensors.items() if key not in (QKV, FC2)}
    for key in (QKV, FC2):
        expected |= {key.replace("layers", f"layers.{n}"): layer for n, layer in enumerate(megatron_tensors[key])}
    assert_holds(checkpoint.unstack("decoder.layers"), expected)


def test_splitting_across_shards_and_joining_again(checkpoint, megatron_tensors):
    parts = checkpoint.select(FC2).split("linear_fc2", ["a", "b", "c"], [1, 2, 1], axis=-1)
    pieces = megatron_tensors[FC2].split([3, 6, 3], -1)
    assert_holds(parts, {FC2.replace("linear_fc2", name): piece for name, piece in zip("abc", pieces, strict=True)})
    joined = parts.join(["c", "a"], "both", axis=1).drop(FC2.replace("linear_fc2", "b"))
    assert_holds(joined, {FC2.replace("linear_fc2", "both"): torch.cat([pieces[2], pieces[0]], 1)})


def test_heads_interleaved_by_group(checkpoint, megatron_tensors):
    layer = checkpoint.unstack("layers").select("model.decoder.layers.2.self_attention").rename(r".*attention\.", "")
    parts = layer.split("linear_qkv", ["q", "k", "v"], [2, 1, 1], groups=3)
    q, k, v = (one.flatten(0, 1) for one in megatron_tensors[QKV][2].view(3, 8, 8).split([4, 2, 2], 1))
    assert_holds(parts, {"q.weight": q, "k.weight": k, "v.weight": v})
    assert_holds(parts.join(["q", "k", "v"], "linear_qkv", groups=3), layer)


def test_a_view_reads_only_the_chunks_it_needs(reads):
    checkpoint = open_checkpoint(ZARR)
    reads.clear()
    view = checkpoint.unstack("layers").split("linear_qkv", ["a", "b", "c", "d"]).rename_prefix("model.decoder", "")
    nested = view.nested()["layers"]["1"]["self_attention"]
    assert (list(nested), reads) == (["a", "b", "c", "d"], [])
    assert (nested["d"]["weight"].shape, reads) == ((6, 8), [("1.1.0", 96)])


@pytest.mark.parametrize(
    ("view", "message"),
    [
        (lambda one: one.rename(".*", "same"), "would both be named"),
        (lambda one: one.rename(lambda key: 3), "which is no key"),
        (lambda one: one.rename("(", ""), "cannot rename"),
        (lambda one: one.rename("model"), "a pattern and its replacement"),
        (lambda one: one.unstack("layer"), "no key has 'layer'"),
        (lambda one: one.split("linear_qkv", ["q", "k"]), "has 3 elements, which cannot be shared as 1:1"),
        (lambda one: one.split("linear_qkv", ["q", "k"], [1]), "one for each part"),
        (lambda one: one.split("linear_qkv", ["q", "k"], 2), "one for each part"),
        (lambda one: one.rename_prefix("model", None), "takes two strings"),
        (lambda one: one.split("linear_qkv", "qkv"), "a list of names"),
        (lambda one: one.split("linear_qkv", ["q"], axis=3), "no axis 3"),
        (lambda one: one.join(["mlp.linear_fc2", "self_attention.linear_qkv"], "x"), r"is bfloat16\[3, 24, 8\]"),
        (lambda one: one.join(["linear_fc2", "linear_qkv"], "x"), "since there is no"),
        (lambda one: one.rename(".*word.*", "model.decoder").nested(), "both an entry and a group"),
    ],
)
def test_a_view_that_makes_no_sense_is_refused(view, message):
    with pytest.raises(UsageError, match=message):
        view(open_checkpoint(ZARR))
