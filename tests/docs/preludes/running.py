"""The preludes of the reference pages on running and debugging."""

from pathlib import Path

import yaml

from tests.docs import cast
from tests.docs.cast import IDS, MASK, TOKENS
from tests.docs.preludes.registry import assert_near, prelude
from tests.helpers.commands import COMMANDS
from tracemark import Converter


@prelude("reference/runtime")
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


@prelude("reference/bundles")
def _(names):
    Path("tokenizer.json").write_text("{}")
    Path("downloaded").symlink_to("release")
    names["program"] = cast.decoder_program()
    yield
    assert names["tokenizer"].read_text() == "{}"
    logits = names["Bundle"]("release").run("main", tokens=TOKENS.numpy())["logits"]
    assert_near(logits, cast.decoder()[1](TOKENS)["logits"])


@prelude("reference/compare")
def _(names):
    names |= {"module": cast.write_faulty_decoders(), "tokens": TOKENS}
    yield
    assert names["result"].diverged
    assert names["tensors"]["block.mix"].shape == (1, 7, 32)


@prelude("reference/reduce")
def _(names):
    names["tokens"] = TOKENS
    cast.write_faulty_decoders()
    yield
    assert "x.pow(2)" in Path("bug/README.txt").read_text()


@prelude("reference/debug-records", "reference/explain-and-profile")
def _(names):
    cast.write_decoder()
    names["tokens"] = TOKENS
    yield
    assert names["op"].source_locations[0].file_name == "tiny_decoder.py"


@prelude("reference/inspect-and-diff")
def _(names):
    cast.write_two_versions()
    yield
    assert "def rms_norm" in Path("report.html").read_text()


@prelude("reference/gate")
def _(names):
    cast.write_two_versions()
    yield
    steps = yaml.safe_load(Path("model.yml").read_text())["jobs"]["gate"]["steps"]
    commands = [words[1:] for step in steps if (words := step.get("run", "").split())[:1] == ["tracemark"]]
    Path("models").mkdir()
    parsed = [COMMANDS[name].make_context(name, arguments).info_name for name, *arguments in commands]
    assert parsed == ["check", "convert", "convert", "diff"]


@prelude("reference/safety")
def _(names):
    cast.write_decoder()
    Path("model.tmk").write_bytes(Path("model.tmk").read_bytes()[:30_000])
    Path("model.onnx").write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")
    yield
