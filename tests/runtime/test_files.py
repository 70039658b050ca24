import torch

from tests.helpers.parity import convert
from tracemark.runtime import Model


def test_a_model_gives_the_files_of_its_bundle_by_role(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    program = convert(torch.sin, (torch.randn(3),))
    program.save_bundle("release", files={"tokenizer": "tokenizer.json"})
    program.save_asset("model.tmk")
    assert Model.open("release").files == {"tokenizer": tmp_path / "release" / "tokenizer.json"}
    assert Model.open("model.tmk", onnx_fallback=True).files == {}
