"""The decoder of an encoder-decoder leaves the rounding of its activations to the kernel."""

from tests.helpers.huggingface import save_tiny
from tracemark.debugging import read_debug_infos
from tracemark.huggingface import from_pretrained


def test_only_the_decoder_changes_its_kernel_and_a_shared_table_is_stored_once(tmp_path):
    sizes = {"d_model": 64, "vocab_size": 8000, "encoder_layers": 1, "decoder_layers": 1}
    save_tiny(tmp_path, "bart", "AutoModelForSeq2SeqLM", **sizes)
    program = from_pretrained(tmp_path).convert(precision="int8-dynamic")
    program.save_asset(path := tmp_path / "m.tmk")
    kernels = {"MatMulNBits", "MatMulIntegerToFloat"}
    found = {one.identifier: {op.kind for op in one.operations} & kernels for one in read_debug_infos(path)}
    assert found == {"encode": {"MatMulIntegerToFloat"}, "decode": {"MatMulNBits"}}
    assert program.check_result.passed and path.stat().st_size < 2 * 8000 * 64
