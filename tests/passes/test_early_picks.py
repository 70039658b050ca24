import pytest
import torch
import torch.nn.functional as F

import tracemark
from tests.helpers.padded_models import WORDS, Encoder, by_kernel, causal, converted, padded_batch
from tests.helpers.parity import assert_matches, assert_program_matches, convert
from tracemark.debugging import compare, read_debug_infos
from tracemark.passes.manager import PassManager
from tracemark.passes.pipeline import PICK_EARLY
from tracemark.runtime import Model

WEIGHT = torch.randn(4, 4)


def last_token(h, mask):
    return h[torch.arange(h.shape[0]), mask.sum(1) - 1]


def also_causal(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, causal(mask)[None, None])


PICKS = {
    "the first": (by_kernel, lambda h, mask: h[:, 0]),
    "the last": (by_kernel, lambda h, mask: h[:, -1]),
    "a slice of the last": (also_causal, lambda h, mask: h[:, -1:]),
    "a list": (by_kernel, lambda h, mask: h[:, [0, -1, 0]]),
    "the last token of each row": (by_kernel, last_token),
    "the last token under a mask that rows share": (also_causal, last_token),
    "a gather": (by_kernel, lambda h, mask: h.gather(1, (mask.sum(1) - 1)[:, None, None].expand(-1, 1, h.shape[2]))),
}


def narrowed(program):
    module = program._module.clone()
    PassManager().run(module, [PICK_EARLY])
    return module


@pytest.mark.parametrize("name", PICKS)
def test_the_last_layer_computes_only_keys_and_values_for_every_position(name):
    program = converted(model := Encoder(*PICKS[name]))
    layers = [op for op in narrowed(program).walk() if op.kind == "linear"]
    few = [op.origins[-1].module_path for op in layers if isinstance(op.result.shape[1], int)]
    assert few == ["layers.1.q", "layers.1.out"]
    assert_program_matches(program, model, [padded_batch(9, 2), padded_batch(1), padded_batch(3, 30, 4, 1)])


def test_each_op_keeps_its_own_origins():
    program = converted(Encoder())
    before, after = (
        [op.origins for op in one.walk() if op.kind != "constant"] for one in (program._module, narrowed(program))
    )
    assert set(before) == set(after)


def test_a_pick_out_of_range_still_fails(tmp_path):
    convert(lambda x, i: (x @ WEIGHT)[:, i], (torch.randn(2, 6, 4), torch.tensor([1])), [(1,), ()]).save_asset(
        tmp_path / "m.tmk"
    )
    with pytest.raises(tracemark.ExecutionError, match=r"test_early_picks\.py"):
        Model.open(tmp_path / "m.tmk").run(torch.randn(2, 3, 4), torch.tensor([3]))


def test_an_id_out_of_range_fails_at_a_position_that_is_not_read(tmp_path):
    words = torch.randn(WORDS, 4)
    convert(lambda ids: (F.embedding(ids, words) @ WEIGHT)[:, 0], padded_batch(6, 6)[:1]).save_asset(tmp_path / "m.tmk")
    with pytest.raises(tracemark.ExecutionError):
        Model.open(tmp_path / "m.tmk").run(torch.tensor([[1, 1, 1, 1, 1, WORDS]] * 2))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x @ WEIGHT).mT[:, :, 0],
        lambda x: (x @ WEIGHT)[0][:1],
        lambda x: (x @ WEIGHT)[..., 1],
        lambda x: (x @ x.mT)[:, 0, -1],
        lambda x: ((h := x @ WEIGHT) @ h.mT)[:, 0],
        lambda x: ((h := x @ x.mT) + h.mT)[:, 0],
        lambda x: (x @ WEIGHT).flatten(1)[:, 5],
        lambda x: (x @ WEIGHT).flatten(0, 1)[2],
        lambda x: (x.sum(1, keepdim=True).expand_as(x) @ WEIGHT)[:, -1],
    ],
)
@pytest.mark.filterwarnings("ignore:the converted model does not take every size")
def test_other_picks_match_eager(function):
    assert_matches(function, (torch.randn(3, 6, 4),), (torch.randn(2, 9, 4),), dynamic=[(0, 1)], atol=1e-4)


@pytest.mark.parametrize("pick", ["the first", "the last", "a slice of the last"])
def test_compare_finds_the_line_of_a_fault_in_the_narrowed_layer(tmp_path, pick):
    model, inputs = Encoder(*PICKS[pick]).eval(), padded_batch(7, 4, 5)
    converted(model).save_asset(good := tmp_path / "good.tmk")
    assert compare(model, good, inputs).first is None
    with torch.no_grad():
        model.layers[1].out.bias += 1
    converted(model).save_onnx(changed := tmp_path / "changed.onnx")
    assert compare(model, good, inputs).first.origin.module_path == "layers.1.out"
    assert compare(changed, good, inputs).first.origin.module_path == "layers.1.out"
    (record,) = read_debug_infos(good)
    assert any("pick-early" in op.metadata("passes") for op in record.operations if op.metadata("passes"))
