"""A message quotes the file that was exported, and never another of the same name."""

import runpy

import pytest
import torch

import tracemark
from tests.helpers.sources import convert_source
from tracemark import ConversionError, Converter
from tracemark.debugging import explain

NET = """import torch
class Net(torch.nn.Module):
    def forward(self, x):
        return {}
"""
REFUSED = "torch.ops.quoted.opaque(x)"


@torch.library.custom_op("quoted::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


opaque.register_fake(torch.empty_like)


def net_in(file, expression):
    file.parent.mkdir(exist_ok=True)
    file.write_text(NET.format(expression))
    return runpy.run_path(str(file))["Net"]()


@pytest.mark.parametrize("export", [torch.export.export, None])
def test_a_refusal_quotes_your_file_and_not_a_librarys_namesake(tmp_path, export):
    module, args = net_in(tmp_path / "utils.py", REFUSED), (torch.ones(3),)
    converter = Converter()
    converter.add_exported_program(export(module, args)) if export else converter.add_pytorch_module(module, args)
    (tmp_path / "utils.py").write_text("# edited since\n" * 9)
    with pytest.raises(ConversionError, match=r"utils\.py:4") as caught:
        converter.convert()
    assert str(caught.value).endswith(f"\n    return {REFUSED}")
    assert [one.source_line for one in converter.check()] == [f"return {REFUSED}"]


def test_entry_points_from_namesakes_each_quote_their_own(tmp_path):
    converter = Converter()
    for name in "ab":
        module = net_in(tmp_path / name / "model.py", f"{REFUSED}  # {name}")
        converter.add_pytorch_module(module, (torch.ones(3),), entrypoint_name=name)
    with pytest.raises(ConversionError, match=r"(?s)# a\n.*# b$"):
        converter.convert()


@pytest.mark.parametrize("export", [torch.export.export, tracemark.export])
def test_namesakes_in_one_model_get_names_of_their_own(tmp_path, export):
    def pair(*expressions):
        nets = [net_in(tmp_path / name / "model.py", one) for name, one in zip("ab", expressions, strict=True)]
        return Converter().add_exported_program(export(torch.nn.Sequential(*nets), (torch.ones(3),)))

    (refusal,) = pair(REFUSED, "x.cos()").check()
    assert refusal.source_line == f"return {REFUSED}"
    pair("x.sin()", "x.cos()").convert().save_asset(tmp_path / "m.tmk")
    text = str(explain(tmp_path / "m.tmk", "Cos_1", source_roots=[tmp_path / "a", tmp_path / "b"]))
    assert "model~2.py:4" in text and "return x.cos()" in text and "x.sin()" not in text


def test_a_refusal_by_a_save_quotes_its_line(tmp_path):
    program = convert_source(tmp_path, NET.format("x.double().conj().to(torch.float8_e4m3fn)[:, :2] * 2"))[1]
    with pytest.raises(ConversionError, match=r"\n    return x"):
        program.save_onnx(tmp_path / "m.onnx", opset=18)


def test_an_artifact_of_namesakes_shows_neither_for_the_other(tmp_path):
    converter = Converter()
    for name, expression in (("a", "x.sin()"), ("b", "x.cos()")):
        module = net_in(tmp_path / name / "model.py", expression)
        converter.add_pytorch_module(module, (torch.ones(3),), entrypoint_name=name)
    converter.convert().save_asset(tmp_path / "m.tmk")
    text = str(explain(tmp_path / "m.tmk", "Cos_0", entrypoint="b", source_roots=[tmp_path / "a"]))
    assert "model.py:4" in text and "x.sin()" not in text
