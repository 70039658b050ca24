"""The preludes of the README, the tutorial, the guides and the contributors' page."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from examples import custom_op
from tests.docs import cast
from tests.docs.cast import IDS, MASK
from tests.docs.preludes.registry import MINILM, assert_near, kinds, prelude, run
from tracemark.backends.onnx.nodes import EMITTERS
from tracemark.converter.importer.lowering import LOWERINGS
from tracemark.ir.definition import DEFINITIONS


@prelude("README")
def _(names):
    cast.write_hub_model(MINILM, "bert", num_hidden_layers=1)
    names |= {"module": cast.EncoderAndHead(), "tokens": IDS}
    yield
    assert_near(names["outputs"]["output"], names["module"](IDS))
    assert "def rms_norm" in Path("report.html").read_text()


@prelude("guides/recipes")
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


@prelude("internals/architecture")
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
