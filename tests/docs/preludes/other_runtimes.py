"""The prelude of the guide to hub folders. Its examples for other libraries are run by `make consumers`."""

from pathlib import Path

from tests.docs import cast
from tests.docs.preludes.registry import MINILM, kinds, prelude


@prelude("guides/other-runtimes")
def _(names):
    cast.write_hub_model(MINILM, "bert", num_hidden_layers=1)
    cast.write_hub_model("HuggingFaceTB/SmolLM2-135M-Instruct", "llama", "AutoModelForCausalLM", num_hidden_layers=1)
    sizes = {"num_layers": 1, "num_decoder_layers": 1, "decoder_start_token_id": 1}
    cast.write_hub_model("google-t5/t5-small", "t5", "AutoModelForSeq2SeqLM", **sizes)
    yield
    for path in ("smol/genai_config.json", "minilm/onnx/model_quantized.onnx", "t5/onnx/decoder_model_merged.onnx"):
        assert Path(path).is_file()
    assert "MatMulNBits" in kinds("minilm")
