import copy
import threading
from collections import ChainMap

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from torch._subclasses import FakeTensorMode

import tracemark
from tests.helpers.checkpoints import TORCH_DIST
from tests.helpers.parity import DYNAMIC, Function, onnx_session
from tracemark import ConversionError, Converter, UsageError
from tracemark.checkpoints import open_checkpoint, weightless
from tracemark.runtime import Model

IDS = torch.tensor([[3, 1, 4], [1, 5, 9]])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 40)
        self.layers = nn.Sequential(nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 40))
        self.head = nn.Linear(40, 50, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("ramp", torch.arange(40) / 39, persistent=False)
        self.register_buffer("shift", torch.randn(40))

    def forward(self, ids):
        return self.head(self.layers(self.embedding(ids) + self.ramp) + self.shift)


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))
        self.register_buffer("other", torch.zeros(2))

    def forward(self, x):
        return self.total.add_(x) + self.other.add_(1)


@pytest.fixture(scope="module")
def model():
    return Tied().eval().requires_grad_(False)


@pytest.fixture(scope="module")
def exported():
    with weightless():
        empty = Tied().eval()
    return tracemark.export(empty, (IDS,), dynamic_shapes=({0: DYNAMIC},))


@pytest.fixture
def run(tmp_path):
    def run(program, *inputs, entry="main"):
        program.save_asset(tmp_path / "m.tmk")
        outputs = Model.open(tmp_path / "m.tmk", threads=1)[entry].run(*(one.numpy() for one in inputs))
        return torch.from_numpy(next(iter(outputs.values())))

    return run


def convert(exported, weights=None, **options):
    return Converter().add_exported_program(exported).convert(weights=weights, **options)


def without(tensors, *keys):
    return {key: tensor.clone() for key, tensor in tensors.items() if key not in keys}


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


def test_a_weightless_module_keeps_its_ties_and_buffers():
    built = []
    with weightless():
        empty, shared = Tied(), nn.Parameter(torch.ones(2))
        empty.first = empty.second = shared
        thread = threading.Thread(target=lambda: built.append(nn.Linear(2, 2)))
        thread.start()
        thread.join()
    assert all(one.is_meta for one in empty.parameters())
    assert (empty.head.weight is empty.embedding.weight, empty.first is empty.second) == (True, True)
    assert not any(one.is_meta for one in (empty.ramp, built[0].weight, nn.Linear(2, 2).weight))


@pytest.mark.parametrize("absent", ["head.weight", "embedding.weight", ""])
def test_a_tie_holds_under_either_name_or_both(tmp_path, model, exported, run, absent):
    save_file(without(model.state_dict(), absent), tmp_path / "model.safetensors")
    ids = torch.randint(50, (5, 3))
    assert_close(run(convert(exported, tmp_path / "model.safetensors"), ids), model(ids))
    assert (tmp_path / "m.tmk").stat().st_size < sum(one.nbytes for one in model.parameters()) + 2 * 50 * 40 * 4


def test_each_weight_is_read_once_and_only_when_it_is_written(tmp_path, model, exported, reads):
    torch.save(model.state_dict(), tmp_path / "m.pt")
    checkpoint = open_checkpoint(tmp_path / "m.pt")
    reads.clear()
    program = convert(exported, checkpoint)
    assert str(program)
    assert max((count for _, count in reads), default=0) <= 40 * 4
    program.save_onnx(tmp_path / "m.onnx")
    assert sorted(count for _, count in reads if count > 40 * 4) == [40 * 40 * 4, 40 * 40 * 4, 50 * 40 * 4]
    assert_close(torch.from_numpy(onnx_session(tmp_path / "m.onnx").run(None, {"ids": IDS.numpy()})[0]), model(IDS))


def test_one_error_lists_every_mismatch(model, exported):
    weights = without(model.state_dict(), "layers.0.weight", "shift")
    weights |= {"layer.0.weight": torch.ones(40, 40), "layers.2.bias": torch.ones(41), "momentum": torch.ones(1)}
    weights |= {"layers.2.weight": torch.ones(40, 40, dtype=torch.int8), "head._extra_state": torch.ones(1)}
    weights["head.weight"][49, 39] += 1
    with pytest.raises(ConversionError) as caught:
        convert(exported, weights)
    assert str(caught.value).splitlines() == [
        "the weights do not fit the model",
        *("", "2 missing:", "  layers.0.weight: float32[40, 40]; nearest is layer.0.weight", "  shift: float32[40]"),
        *("", "2 unexpected:", "  layer.0.weight", "  momentum"),
        *("", "2 of the wrong shape or kind:", "  layers.2.weight: int8[40, 40], where the model has float32[40, 40]"),
        "  layers.2.bias: float32[41], where the model has float32[40]",
        *("", "1 tied in the model, but different:", "  embedding.weight and head.weight"),
    ]


def test_a_wrong_prefix_is_pointed_out(model, exported):
    with pytest.raises(ConversionError, match=r"rename_prefix\('module', ''\)"):
        convert(exported, {f"module.{key}": tensor for key, tensor in model.state_dict().items()})


def test_weights_are_cast_to_the_models_dtype(model, exported, run):
    halves = {key: tensor.bfloat16() for key, tensor in model.state_dict().items()}
    rounded = copy.deepcopy(model)
    rounded.load_state_dict(halves)
    assert_close(run(convert(exported, halves), IDS), rounded(IDS))


def test_a_cast_that_overflows_is_an_error(tmp_path):
    with weightless():
        empty = nn.Linear(2, 2, bias=False).half()
    converter = Converter().add_pytorch_module(empty, (torch.ones(1, 2).half(),))
    with pytest.raises(ConversionError, match="'weight' has values that the model's float16 cannot hold"):
        converter.convert(weights={"weight": torch.full((2, 2), 1e5)}).save_onnx(tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_any_mapping_serves_and_a_non_persistent_buffer_is_kept(tmp_path, model, exported, run):
    save_file(without(model.state_dict(), "shift"), tmp_path / "model.safetensors")
    more = {"shift": model.shift.numpy(), "ramp": torch.zeros(40)}
    assert_close(run(convert(exported, ChainMap(more, open_checkpoint(tmp_path))), IDS), model(IDS))
    with pytest.raises(UsageError, match="no dense tensor with data under 'shift'"):
        convert(exported, model.state_dict() | {"shift": 3})
    with pytest.raises(UsageError, match="a path or a mapping"):
        convert(exported, model)


def test_weights_replace_those_of_a_real_module_and_leave_it_alone(model, run):
    other = Tied().eval()
    before = other(IDS)
    assert_close(run(convert(torch.export.export(other, (IDS,)), model.state_dict()), IDS), model(IDS))
    assert other(IDS).equal(before)


def test_without_weights_it_is_an_error_even_after_saving(tmp_path, model, exported, run):
    torch.export.save(exported, tmp_path / "m.pt2")
    loaded = torch.export.load(tmp_path / "m.pt2")
    for program in (exported, loaded):
        with pytest.raises(ConversionError, match="holds no dense data; give a checkpoint as weights="):
            convert(program)
    assert_close(run(convert(loaded, without(model.state_dict(), "head.weight")), IDS), model(IDS))
    with pytest.raises(ConversionError, match=r"1 missing:\n  layers\.2\.weight"):
        convert(loaded, without(model.state_dict(), "layers.2.weight"))


@pytest.mark.parametrize("strict", [False, True])
def test_a_copy_can_be_exported_inside_the_block(model, run, strict):
    with weightless():
        empty = copy.deepcopy(Tied().eval()).double().float()
        program = tracemark.export(empty, (IDS,), strict=strict)
    assert all(one.is_meta for one in (*empty.parameters(), *program.parameters()))
    assert_close(run(convert(program, model.state_dict()), IDS), model(IDS))


def test_a_module_built_on_the_meta_device(model, run):
    with torch.device("meta"):
        empty, layers, x = Tied().eval(), Tied().layers, torch.ones(2, 40)
    program = Converter().add_pytorch_module(layers, (x,), weights=model.layers.state_dict()).convert()
    assert_close(run(program, torch.ones(2, 40)), model.layers(torch.ones(2, 40)))
    with pytest.raises(
        ConversionError, match=r"'ramp' is on the meta device.* under tracemark\.checkpoints\.weightless"
    ):
        Converter().add_pytorch_module(empty, (IDS,)).convert(weights=model.state_dict())


def test_fake_weights_are_neither_tied_nor_read(model, run):
    with FakeTensorMode():
        program = torch.export.export(Tied().layers, (torch.ones(2, 40),))
    with pytest.raises(ConversionError, match="holds no dense data"):
        convert(program)
    assert_close(run(convert(program, model.layers.state_dict()), torch.ones(2, 40)), model.layers(torch.ones(2, 40)))


def test_what_was_computed_from_an_empty_parameter_is_an_error():
    with weightless():
        empty = Function(lambda x: x + empty.doubled)
        empty.weight = nn.Parameter(torch.ones(2))
        empty.doubled = empty.weight.detach() * 2
    with pytest.raises(ConversionError, match="'doubled' is on the meta device"):
        Converter().add_pytorch_module(empty, (torch.ones(2),)).convert(weights={"weight": torch.ones(2)})


def test_recurrent_layers_batch_norm_and_unused_weights(run):
    def build():
        module = Function(lambda x: torch.vmap(torch.sin)(module.lstm(module.front(x))[0]))
        module.front = nn.Sequential(nn.Conv1d(3, 4, 2), nn.BatchNorm1d(4))
        module.lstm, module.unused = nn.LSTM(5, 6), nn.Linear(2, 2)
        return module

    real, x = build(), torch.randn(2, 3, 6)
    real.front(x)
    with weightless():
        empty = build().eval()
    weights = without(real.state_dict(), "unused.weight", "front.1.num_batches_tracked")
    assert_close(run(Converter().add_pytorch_module(empty, (x,), weights=weights).convert(), x), real.eval()(x))


def test_states_start_from_the_checkpoint(tmp_path):
    with torch.device("meta"):
        empty = Total()
    torch.export.save(tracemark.export(empty, (torch.ones(2),)), tmp_path / "m.pt2")
    weights = {"total": torch.tensor([10.0, 20.0]), "other": torch.tensor([0.5, 0.5])}
    convert(torch.export.load(tmp_path / "m.pt2"), weights).save_asset(tmp_path / "m.tmk")
    loaded = Model.open(tmp_path / "m.tmk", threads=1)
    assert [loaded.run(np.ones(2, np.float32))["output"].tolist() for _ in range(2)] == [[12.5, 22.5], [14.5, 24.5]]
    converter = Converter().add_pytorch_module(empty, (torch.ones(2),), entrypoint_name="a", weights=weights)
    converter.add_pytorch_module(empty, (torch.ones(2),), entrypoint_name="b")
    with pytest.raises(UsageError, match="share the state 'total' have weights that differ"):
        converter.convert(weights=weights | {"total": torch.zeros(2)})


def test_entry_points_share_weights_or_have_their_own(tmp_path, model, exported, run):
    other = Tied().eval()
    torch.save(model.state_dict(), tmp_path / "m.pt")
    converter = (
        Converter()
        .add_exported_program(exported, entrypoint_name="a")
        .add_exported_program(exported, entrypoint_name="b", weights=tmp_path)
    )
    converter.convert(weights=tmp_path / "m.pt").save_asset(tmp_path / "once.tmk")
    assert (tmp_path / "once.tmk").stat().st_size < 2 * sum(one.nbytes for one in model.parameters())
    program = converter.convert(weights=other.state_dict())
    assert_close(run(program, IDS, entry="a"), other(IDS))
    assert_close(run(program, IDS, entry="b"), model(IDS))
    with pytest.raises(UsageError, match="would go unused"):
        Converter().add_exported_program(exported, weights=tmp_path).convert(weights={})


def test_a_megatron_checkpoint_into_a_module_with_other_names(megatron_tensors, run):
    def forward(ids):
        x = empty.embed(ids)
        for layer in empty.layers:
            x = x + layer["out"](layer["gate"](x).sigmoid() * layer["up"](x))
        return x * empty.gain

    with weightless():
        empty, sizes = Function(forward), {"gate": (8, 12), "up": (8, 12), "out": (12, 8)}
        empty.embed, empty.gain = nn.Embedding(16, 8), nn.Parameter(torch.ones(8))
        layers = ({name: nn.Linear(*size, bias=False) for name, size in sizes.items()} for _ in range(3))
        empty.layers = nn.ModuleList(map(nn.ModuleDict, layers))
    weights = (
        open_checkpoint(TORCH_DIST, ["model"])
        .unstack("decoder.layers")
        .split("self_attention.linear_qkv", ["gate", "up"])
        .rename_prefix("model.decoder", "")
        .rename_prefix("model.embedding.word_embeddings", "embed")
        .rename(r"mlp\.linear_fc2", "out")
        .rename("final_layernorm.weight", "gain")
    )
    gain, outs, fused, table = (megatron_tensors[key].float() for key in sorted(megatron_tensors))
    x = table[IDS]
    for out, both in zip(outs, fused, strict=True):
        x = x + ((x @ both[:12].T).sigmoid() * (x @ both[12:].T)) @ out.T
    assert_close(run(Converter().add_pytorch_module(empty, (IDS,)).convert(weights=weights), IDS), x * gain)


def test_a_transformers_model_from_its_config_and_its_shards(tmp_path, run):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=True, use_cache=False)
    real = transformers.LlamaForCausalLM(config).eval()
    real.save_pretrained(tmp_path / "hf", max_shard_size="20KB")
    assert len(list((tmp_path / "hf").glob("*.safetensors"))) > 2
    with weightless():
        empty = transformers.AutoModelForCausalLM.from_config(config).eval()
    converter = Converter().add_pytorch_module(empty, (IDS,), dynamic_shapes=({0: DYNAMIC, 1: DYNAMIC},))
    ids = torch.randint(64, (3, 7))
    assert_close(run(converter.convert(weights=tmp_path / "hf"), ids), real(ids).logits)


def test_a_view_of_a_weight_that_is_replaced_is_refused():
    class Viewing(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(4, 2))
            self.top = self.weight.data[:3]

        def forward(self, x):
            return x + self.top + self.weight[1:]

    converter = Converter().add_pytorch_module(Viewing(), (torch.ones(3, 2),))
    with pytest.raises(ConversionError, match="'top' shares memory with 'weight'"):
        converter.convert(weights={"weight": torch.ones(4, 2)})
