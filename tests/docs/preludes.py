"""For each page: the names and files that its examples take for granted, and then what they must have done."""

import shutil
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.export import Dim

import tracemark
from examples import custom_op
from tests.docs import cast
from tests.docs.cast import IDS, MASK, TOKENS
from tests.helpers.checkpoints import TORCH_DIST, pack
from tracemark import Converter
from tracemark.backends.onnx.nodes import EMITTERS
from tracemark.bundles import verify
from tracemark.converter.importer.lowering import LOWERINGS
from tracemark.debugging import read_debug_infos
from tracemark.ir.definition import DEFINITIONS
from tracemark.runtime import Model
from tracemark.tensorrt import build_engines

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PRELUDES = dict.fromkeys(("command-line", "installing", "ir"), nullcontext)


def prelude(*pages):
    return lambda function: PRELUDES.update(dict.fromkeys(pages, contextmanager(function)))


def assert_near(got, want, atol=1e-4):
    np.testing.assert_allclose(got, want.detach(), atol=atol)


def run(path, *inputs):
    with Model.open(path) as model:
        return next(iter(model.run(*inputs).values()))


def kinds(path):
    return [op.kind for op in read_debug_infos(path)[0].operations]


@prelude("README")
def _(names):
    cast.write_hub_model(MINILM, "bert", num_hidden_layers=1)
    names |= {"module": cast.EncoderAndHead(), "tokens": IDS}
    yield
    assert_near(names["outputs"]["output"], names["module"](IDS))
    assert "def rms_norm" in Path("report.html").read_text()


@prelude("recipes")
def _(names):
    encoder = cast.write_hub_model(MINILM, "bert", num_hidden_layers=1)
    classifier, tagger = cast.heads().values()
    weights = classifier.state_dict() | tagger.state_dict()
    state = {"model": weights, "optimizer": {"momentum": torch.zeros(100, 32)}, "step": 4000}
    with pytest.warns(UserWarning, match="single process"):
        dcp.save(state, storage_writer=dcp.FileSystemWriter("step_4000", single_file_per_rank=False), no_dist=True)
    names |= {"ids": IDS, "mask": MASK}
    yield
    del sys.modules["scorer"]
    want = encoder(torch.zeros(1, 3, dtype=torch.int64)).last_hidden_state[0].mean(0)
    assert names["cat"] @ (want / want.norm()).detach().numpy() > 0.995
    assert_near(names["labels"], classifier(IDS, MASK)["labels"])
    assert_near(names["tags"], tagger(IDS, MASK)["tags"])


@prelude("converting")
def _(names):
    example, growing = (torch.ones(1, 4), [torch.ones(2, 4), torch.ones(2, 4)]), [{0: Dim("past")}] * 2
    step = tracemark.export(cast.Step(), example, dynamic_shapes=(None, growing))
    names |= {"module": cast.EncoderAndHead(), "tokens": IDS, "step": step}
    yield
    assert_near(run("model.tmk", IDS[:1, :5]), names["module"](IDS[:1, :5]))
    names["converter"].convert().save_asset("step.tmk")
    with Model.open("step.tmk") as model:
        assert [model.run(example[0])["output_0"][0] for _ in range(3)] == [1, 4, 9]


@prelude("checking")
def _(names):
    names |= {"tracemark": tracemark, "module": cast.decoder()[1], "tokens": TOKENS}
    yield
    assert names["program"].check_result.verdict == "very close"


@prelude("hugging-face")
def _(names):
    causal = cast.write_hub_model(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "llama", "AutoModelForCausalLM", num_hidden_layers=1
    )
    sizes = {"num_layers": 1, "num_decoder_layers": 1, "decoder_start_token_id": 1}
    cast.write_hub_model("google-t5/t5-small", "t5", "AutoModelForSeq2SeqLM", **sizes)
    prompt = IDS[:2, :4].numpy()
    names |= {"prompt": prompt, "mask": np.ones_like(prompt), "source": prompt[:1], "decoder_start_token_id": 1}
    yield
    assert {value.shape[2] for value in names["session"].state.values()} == {5}
    assert names["logits"].shape == (1, causal.config.vocab_size)


@prelude("checkpoints")
def _(names):
    eager = cast.write_hub_model("llama", "llama", "AutoModelForCausalLM", num_hidden_layers=1)
    pack(TORCH_DIST, "model.nemo", under="weights")
    fused = {"self_attention.linear_qkv": torch.ones(2, 48, 4), "mlp.linear_fc1": torch.ones(2, 6, 4)}
    Path("nemo").mkdir()
    torch.save({f"model.decoder.layers.{key}.weight": one for key, one in fused.items()}, "nemo/model_weights.ckpt")
    pack("nemo", "llama.nemo")
    names["ids"] = IDS
    yield
    assert_near(run("llama.tmk", IDS), eager(IDS).logits)
    assert names["weights"]["model.layers.1.self_attention.q_proj.weight"].shape == (32, 4)


@prelude("extending")
def _(names):
    names |= {"torch": torch, "converter": custom_op.converter(), "quick_gelu": custom_op.quick_gelu}
    yield
    x = torch.randn(5, 4)
    for name in ("with_torch", "with_the_builder", "as_one_onnx_node"):
        converter = names["converter"].register_lowering(
            custom_op.quick_gelu, names[name], builder=name != "with_torch"
        )
        converter.convert().save_asset("model.tmk")
        assert_near(run("model.tmk", x), custom_op.Model()(x))


@prelude("precision")
def _(names):
    names |= {"converter": cast.decoder()[0], "tokens": TOKENS}
    yield
    assert "(at least 0.995)" in str(names["program"].precision_plan)


@prelude("partitioning")
def _(names):
    module, sizes = cast.EncoderAndHead(), ({0: Dim("batch"), 1: Dim("length")},)
    names["program"] = Converter().add_pytorch_module(module, (IDS,), dynamic_shapes=sizes).convert()
    names |= {"classifier": cast.exported_head("classify"), "tagger": cast.exported_head("tag")}
    yield
    assert_near(run("model.tmk", IDS[:1]), module(IDS[:1]))


@prelude("runtime")
def _(names):
    cast.write_decoder()
    converter = Converter()
    for name in cast.heads():
        converter.add_exported_program(cast.exported_head(name), entrypoint_name=name)
    converter.convert().save_asset("heads.tmk")
    names |= {"tokens": TOKENS, "ids": IDS, "mask": MASK}
    yield
    assert_near(names["outputs"]["logits"], cast.decoder()[1](TOKENS)["logits"])
    assert_near(names["results"]["tag"]["tags"], cast.heads()["tag"](IDS, MASK)["tags"])


@prelude("bundles")
def _(names):
    Path("tokenizer.json").write_text("{}")
    Path("downloaded").symlink_to("release")
    names["program"] = cast.decoder_program()
    yield
    assert names["tokenizer"].read_text() == "{}"
    logits = names["Bundle"]("release").run("main", tokens=TOKENS.numpy())["logits"]
    assert_near(logits, cast.decoder()[1](TOKENS)["logits"])


@prelude("tensorrt")
def _(names):
    pytest.importorskip("tensorrt_rtx")
    sizes = ({0: Dim("batch"), 1: Dim("length")},)
    module = cast.EncoderAndHead()
    names["converter"] = Converter().add_pytorch_module(module, (IDS,), dynamic_shapes=sizes, input_names=["tokens"])
    yield
    assert verify("engines").format == "tensorrt"


@prelude("engines")
def _(names):
    pytest.importorskip("tensorrt_rtx")
    module, x = torch.nn.Linear(4, 4), torch.randn(3, 4)
    sizes = ({0: Dim("batch")},)
    names["program"] = Converter().add_pytorch_module(module, (x,), dynamic_shapes=sizes).convert()
    Path("onnx/unet").mkdir(parents=True)
    for file, dtype in {"head": "bfloat16", "vit_fp32": "float", "unet/model": "float"}.items():
        graph = f"g ({dtype}[batch, 4] x) => ({dtype}[batch, 4] y) {{ y = Add(x, x) }}"
        onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {graph}'), f"onnx/{file}.onnx")
    yield
    assert [result.status for result in names["results"]] == ["unchanged"] * 2
    configured = build_engines("onnx", "configured", profiles={"vit:batch": (1, 4, 8)})
    assert [(result.name, result.status) for result in configured] == [("vit", "built"), ("unet", "built")]
    assert_near(names["model"].run(x)["output"], module(x))


@prelude("compare")
def _(names):
    cast.write_decoder()
    converter, module = cast.load_decoder()
    with torch.no_grad():
        module.embedding.weight.mul_(1e19)
        converter.convert(check=False).save_onnx("model.onnx")
        module.load_state_dict(cast.decoder()[1].state_dict())
    converter.register_lowering(torch.ops.aten.erf, torch.tanh).convert(check=False).save_asset("model.tmk")
    names |= {"module": module, "tokens": TOKENS}
    yield
    assert names["result"].diverged
    assert names["tensors"]["block.mix"].shape == (1, 7, 32)


@prelude("debug-records", "explain-and-profile")
def _(names):
    cast.write_decoder()
    names["tokens"] = TOKENS
    yield
    assert names["op"].source_locations[0].file_name == "tiny_decoder.py"


@prelude("inspect-and-diff")
def _(names):
    cast.write_decoder()
    shutil.copy("model.tmk", "before.tmk")
    edited = cast.DECODER.read_text().replace("1e-6", "1e-5").replace("embedding(tokens)", "embedding(tokens) * 2")
    Path("edited").mkdir()
    Path("edited/tiny_decoder.py").write_text(edited)
    converter, module = cast.load_decoder(Path("edited/tiny_decoder.py"))
    with torch.no_grad():
        module.block.mix.weight[0] *= 1.01
    converter.convert().save_asset("after.tmk")
    yield
    assert "def rms_norm" in Path("report.html").read_text()


@prelude("safety")
def _(names):
    cast.write_decoder()
    Path("model.tmk").write_bytes(Path("model.tmk").read_bytes()[:30_000])
    Path("model.onnx").write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")
    yield


@prelude("architecture")
def _(names):
    converter, x = custom_op.converter(), torch.randn(2, 4)
    converter.check()  # imports all that registers itself
    tables = [(table, set(table)) for table in (DEFINITIONS, LOWERINGS, EMITTERS)]
    try:
        yield
        assert kinds("quick.onnx") == ["QuickGelu"]
        assert_near(run("quick.onnx", x), x * torch.sigmoid(1.5 * x))
        converter.convert().save_onnx("standard.onnx")
        assert "QuickGelu" not in kinds("standard.onnx")
        assert_near(run("standard.onnx", x), custom_op.Model()(x))
    finally:
        for table, before in tables:
            for added in table.keys() - before:
                del table[added]
