"""The preludes of the README, the tutorial, the guides and the contributors' page."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.export import Dim

from examples import custom_op
from tests.docs import cast
from tests.docs.cast import IDS, MASK, TOKENS
from tests.docs.preludes.registry import assert_near, kinds, prelude, run
from tests.docs.preludes.text import write_sentence_model
from tests.helpers.ir import assert_becomes
from tests.passes.test_cases import read_cases
from tracemark import Converter
from tracemark.backends.onnx.nodes import EMITTERS
from tracemark.converter.importer.lowering import LOWERINGS
from tracemark.ir.definition import DEFINITIONS


@prelude("README")
def _(names):
    write_sentence_model()
    names |= {"module": cast.EncoderAndHead(), "tokens": IDS}
    yield
    assert_near(names["outputs"]["output"], names["module"](IDS))
    assert "def rms_norm" in Path("report.html").read_text()


@prelude("tutorial")
def _(names):
    yield
    del sys.modules["scorer"]
    assert np.isnan(run("scorer.tmk", np.load("rows.npz")["x"])).any(1).tolist() == [False, True, False]


@prelude("guides/converting")
def _(names):
    names |= {"module": cast.EncoderAndHead(), "ids": IDS}
    yield
    assert_near(run("model.onnx", IDS[:1, :5]), names["module"](IDS[:1, :5]))
    assert_near(run("custom.onnx", torch.ones(2, 4)), custom_op.Model()(torch.ones(2, 4)))


@prelude("guides/migrating")
def _(names):
    yield
    images = torch.randn(2, 3, 9, 9)
    for path in ("model.onnx", "second.onnx", "small.onnx"):
        assert_near(run(path, images), names["model"](images), atol=1e-2 if path == "small.onnx" else 1e-4)


@prelude("guides/running")
def _(names):
    cast.write_decoder()
    yield
    assert_near(names["results"][1]["logits"], cast.decoder()[1](torch.tensor([[4, 5]]))["logits"])


@prelude("guides/precision")
def _(names):
    names |= {"converter": cast.decoder()[0], "tokens": TOKENS}
    yield
    assert "int8" in str(names["program"].precision_plan)


@prelude("guides/debugging")
def _(names):
    names |= {"module": cast.write_faulty_decoders(), "tokens": TOKENS}
    yield
    assert names["result"].diverged


@prelude("guides/profiling")
def _(names):
    cast.write_two_versions()
    yield
    assert "def rms_norm" in Path("report.html").read_text()


@prelude("guides/releasing")
def _(names):
    Path("tokenizer.json").write_text("{}")
    names["program"] = cast.decoder_program()
    yield
    assert b"tiny_decoder" not in Path("shipped/main.onnx").read_bytes()
    assert_near(run("shipped", TOKENS), cast.decoder()[1](TOKENS)["logits"])


@prelude("guides/checkpoints")
def _(names):
    eager = cast.write_hub_model("llama", "llama", "AutoModelForCausalLM", num_hidden_layers=1)
    shutil.copytree("llama", "llama-config", ignore=shutil.ignore_patterns("*.safetensors"))
    cast.write_megatron_run("megatron-run", eager)
    classifier, tagger = cast.heads().values()
    weights = classifier.state_dict() | tagger.state_dict()
    state = {"model": weights, "optimizer": {"momentum": torch.zeros(100, 32)}, "step": 4000}
    with pytest.warns(UserWarning, match="single process"):
        dcp.save(state, storage_writer=dcp.FileSystemWriter("step_4000", single_file_per_rank=False), no_dist=True)
    names |= {"ids": IDS, "mask": MASK}
    yield
    assert_near(run("llama.tmk", IDS), eager(IDS).logits)
    prompt = torch.zeros(1, 4, dtype=torch.int64)  # The tiny tokenizer knows none of the words.
    tokens = eager.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=8)[0, 4:]
    assert names["text"].split() == [f"w{token}" for token in tokens]
    assert_near(names["labels"], classifier(IDS, MASK)["labels"])
    assert_near(names["tags"], tagger(IDS, MASK)["tags"])


@prelude("guides/tensorrt")
def _(names):
    pytest.importorskip("tensorrt_rtx")
    module, sizes = cast.EncoderAndHead(), ({0: Dim("batch"), 1: Dim("length")},)
    names["converter"] = Converter().add_pytorch_module(module, (IDS,), dynamic_shapes=sizes, input_names=["tokens"])
    yield
    assert_near(names["outputs"]["output"], module(torch.tensor([[1, 2, 3]])), atol=0.01)


@prelude("guides/gpu")
def _(names):
    module, sizes = cast.EncoderAndHead(), ({0: Dim("batch"), 1: Dim("length")},)
    names["converter"] = Converter().add_pytorch_module(module, (IDS,), dynamic_shapes=sizes, input_names=["tokens"])
    yield
    assert_near(names["outputs"]["output"], module(torch.tensor([[1, 2, 3]])), atol=0.01)


@prelude("CONTRIBUTING")
def _(names):
    converter, x = custom_op.converter(), torch.randn(2, 4)
    converter.check()  # imports all that registers itself
    tables = [(table, set(table)) for table in (DEFINITIONS, LOWERINGS, EMITTERS)]
    try:
        yield
        names["test_quick_gelu"]()
        cases = list(read_cases(Path("quick_gelu.ir")))
        assert len(cases) == 2
        for case in cases:
            assert_becomes(case.before, [names["FUSE_QUICK_GELU"]], case.after)
        assert kinds("quick.onnx") == ["QuickGelu"]
        assert_near(run("quick.onnx", x), x * torch.sigmoid(1.5 * x))
        converter.convert().save_onnx("standard.onnx")
        assert "QuickGelu" not in kinds("standard.onnx")
        assert_near(run("standard.onnx", x), custom_op.Model()(x))
    finally:
        for table, before in tables:
            for added in table.keys() - before:
                del table[added]
