"""The preludes of the reference pages on converting."""

from pathlib import Path

import onnx
import pytest
import torch
from torch.export import Dim

import tracemark
from examples import custom_op
from tests.docs import cast
from tests.docs.cast import IDS, TOKENS
from tests.docs.preludes.registry import assert_near, prelude, run
from tests.helpers.checkpoints import TORCH_DIST, pack
from tracemark import Converter
from tracemark.bundles import verify
from tracemark.runtime import Model
from tracemark.tensorrt import build_engines


@prelude("reference/converting")
def _(names):
    example, growing = (torch.ones(1, 4), [torch.ones(2, 4), torch.ones(2, 4)]), [{0: Dim("past")}] * 2
    step = tracemark.export(cast.Step(), example, dynamic_shapes=(None, growing))
    names |= {"module": cast.EncoderAndHead(), "tokens": IDS, "step": step}
    yield
    assert_near(run("model.tmk", IDS[:1, :5]), names["module"](IDS[:1, :5]))
    names["converter"].convert().save_asset("step.tmk")
    with Model.open("step.tmk") as model:
        assert [model.run(example[0])["output_0"][0] for _ in range(3)] == [1, 4, 9]


@prelude("reference/checking")
def _(names):
    names |= {"tracemark": tracemark, "module": cast.decoder()[1], "tokens": TOKENS}
    yield
    assert names["program"].check_result.verdict == "very close"


@prelude("reference/hugging-face")
def _(names):
    sizes = {"num_layers": 1, "num_decoder_layers": 1, "decoder_start_token_id": 1}
    cast.write_hub_model("google-t5/t5-small", "t5", "AutoModelForSeq2SeqLM", **sizes)
    yield
    with Model.open("t5.tmk") as model:
        assert set(model.entrypoint_names) == {"encode", "decode"}


@prelude("reference/checkpoints")
def _(names):
    pack(TORCH_DIST, "model.nemo", under="weights")
    fused = {"self_attention.linear_qkv": torch.ones(2, 48, 4), "mlp.linear_fc1": torch.ones(2, 6, 4)}
    Path("nemo").mkdir()
    torch.save({f"model.decoder.layers.{key}.weight": one for key, one in fused.items()}, "nemo/model_weights.ckpt")
    pack("nemo", "llama.nemo")
    yield
    assert names["weights"]["model.layers.1.self_attention.q_proj.weight"].shape == (32, 4)


@prelude("reference/lowerings")
def _(names):
    names |= {"torch": torch, "converter": custom_op.converter(), "quick_gelu": custom_op.quick_gelu}
    yield
    x = torch.randn(5, 4)
    for name in ("with_torch", "with_the_builder", "as_standard_nodes", "as_one_onnx_node"):
        converter = names["converter"].register_lowering(
            custom_op.quick_gelu, names[name], builder=name != "with_torch"
        )
        converter.convert().save_asset("model.tmk")
        assert_near(run("model.tmk", x), custom_op.Model()(x))


@prelude("reference/precision")
def _(names):
    names["converter"] = cast.decoder()[0]
    yield
    counts = str(names["program"].precision_plan).splitlines()[0]
    assert "in int4" in counts
    assert "in fp16" in counts


@prelude("reference/partitioning")
def _(names):
    module, sizes = cast.EncoderAndHead(), ({0: Dim("batch"), 1: Dim("length")},)
    names["program"] = Converter().add_pytorch_module(module, (IDS,), dynamic_shapes=sizes).convert()
    names |= {"classifier": cast.exported_head("classify"), "tagger": cast.exported_head("tag")}
    yield
    assert_near(run("model.tmk", IDS[:1]), module(IDS[:1]))


@prelude("reference/tensorrt")
def _(names):
    pytest.importorskip("tensorrt_rtx")
    sizes = ({0: Dim("batch"), 1: Dim("length")},)
    module = cast.EncoderAndHead()
    names["converter"] = Converter().add_pytorch_module(module, (IDS,), dynamic_shapes=sizes, input_names=["tokens"])
    yield
    assert verify("engines").format == "tensorrt"


@prelude("reference/engines")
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
