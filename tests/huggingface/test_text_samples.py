"""Plain text as the samples of a precision."""

from pathlib import Path

import pytest
import torch
import transformers

from tests.helpers.huggingface import save_tiny, save_tokenizer
from tests.helpers.precision import at
from tracemark import ArtifactError, TracemarkWarning, UsageError
from tracemark.huggingface import from_pretrained
from tracemark.huggingface.text_samples import text_samples
from tracemark.precision import Policy

IDS = torch.randint(3, 120, (300,), generator=torch.Generator().manual_seed(0))
TEXT = "".join(f"w{token}" + " \n"[index % 10 == 9] for index, token in enumerate(IDS.tolist()))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny(folder, "gpt2", "AutoModelForCausalLM", n_layer=1, n_inner=64, n_positions=102)
    save_tokenizer(folder)
    return folder


def rows_of(folder, *texts, inputs=("input_ids",)):
    config, files = transformers.AutoConfig.from_pretrained(folder), {"tokenizer": folder / "tokenizer.json"}
    return [
        row for _, call in text_samples(lambda: files, config, texts, {"main": inputs}) for row in call["input_ids"]
    ]


def test_a_file_on_the_command_line_gives_what_its_tokens_give(tracemark, folder):
    Path("notes.txt").write_text(TEXT)
    code, printed = tracemark(
        "convert", f"hf:{folder}", "--precision", "int4", "--sample-text", "notes.txt", "-o", "a.tmk"
    )
    assert (code, "\nchecked against eager PyTorch" in printed) == (0, True), printed
    policy = Policy("int4", samples=[(IDS.view(3, 100), torch.ones(3, 100, dtype=torch.int64))])
    (program := from_pretrained(folder).convert(precision=policy, check=False)).save_asset("b.tmk")
    assert "rounding is compensated" in str(program.precision_plan)
    assert Path("a.tmk").read_bytes() == Path("b.tmk").read_bytes()


def test_text_goes_through_an_encoder_and_its_decoder(tmp_path):
    save_tiny(tmp_path, "t5", "AutoModelForSeq2SeqLM", num_layers=1, num_decoder_layers=1, d_ff=64, d_kv=16)
    save_tokenizer(tmp_path)
    program = from_pretrained(tmp_path).convert(precision=Policy("int4", samples=[TEXT, "w5 w6"]))
    decisions = program.precision_plan._contents.decisions.items()
    layers = {key: one.choice for key, one in decisions if "linear#" in key and one.choice.precision == "int4"}
    assert {key.partition("/")[0] for key in layers} == {"encode", "decode"}
    assert all(choice.is_compensated for key, choice in layers.items() if "lm_head" not in key)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_is_read_as_editors_save_it(folder, tmp_path, encoding, newline):
    (tmp_path / "notes.txt").write_text(TEXT, encoding, newline=newline)
    assert torch.equal(torch.cat(rows_of(folder, tmp_path / "notes.txt")), IDS)


def test_a_long_text_is_sampled_from_start_to_end(folder):
    tokens = torch.cat(rows_of(folder, "w3 " * 100_000 + "w4 " * 100_000))
    assert 7500 < len(tokens) < 9000
    assert set(tokens.tolist()) == {3, 4}
    assert 0.4 < (tokens == 3).float().mean() < 0.6


@pytest.mark.parametrize(
    ("content", "error", "message"),
    [
        (b"", ArtifactError, "notes.txt is empty"),
        (b" \r\n", UsageError, "the samples hold no text"),
        ("café w3".encode("cp1252"), ArtifactError, "notes.txt is not UTF-8 text at byte 3; save it as UTF-8"),
        (b"PK\x03\x04....", ArtifactError, "notes.txt is not text: it is a zip archive"),
    ],
)
def test_a_file_without_text_is_refused(folder, tmp_path, content, error, message):
    (tmp_path / "notes.txt").write_bytes(content)
    with pytest.raises(error, match=message):
        rows_of(folder, tmp_path / "notes.txt")


def test_a_files_name_that_is_given_as_text_draws_a_warning(folder):
    with pytest.warns(TracemarkWarning, match="only 3 tokens.*a file is given as a Path"):
        rows_of(folder, "notes.txt")


def test_text_is_refused_where_nothing_can_read_it(folder):
    with pytest.raises(UsageError, match="which takes pixel_values; give arrays"):
        rows_of(folder, TEXT, inputs=("input_ids", "pixel_values"))
    with pytest.raises(UsageError, match="only a Hugging Face model has a tokenizer"):
        at(Policy("int4", samples=[TEXT]))
    with pytest.raises(UsageError, match="either texts or arrays"):
        Policy("int4", samples=[TEXT, (IDS,)])
