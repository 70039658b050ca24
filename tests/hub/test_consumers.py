"""The real libraries load hub folders, offline, and give eager's results. `make consumers` runs this."""

import json
import os
import subprocess
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests.docs.pages import PAGES, blocks
from tests.helpers.huggingface import save_tiny
from tracemark import debugging, huggingface

INSTALLED = os.environ.get("TRACEMARK_CONSUMERS")
pytestmark = [pytest.mark.skipif(not INSTALLED, reason="run by `make consumers`"), pytest.mark.pretrained]

PYTHON, NODE_MODULES = (Path(INSTALLED or "", name).absolute() for name in ("bin/python", "node_modules"))
OFFLINE = {"HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1", "NODE_PATH": str(NODE_MODULES)}
SCRIPTS = Path(__file__).with_name("consumers")
MINILM, SMOLLM2 = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
T5, WHISPER, GPT2 = "google-t5/t5-small", "openai/whisper-tiny", "distilbert/distilgpt2"
TEXTS = ["The cat sat.", "A much longer sentence, so that the other one has to be padded to its length."]
SOURCES = [f"translate English to German: {text}" for text in (*TEXTS, f"{TEXTS[1]} {TEXTS[0]}")]
CHATS = [[{"role": "user", "content": text}] for text in ("What is the capital of France?", "Hi!")]
NEW_TOKENS = 12

EMBEDDERS = {"sentence_transformers_embed": {}, "js_embed": {}}
CAUSAL = {
    "optimum_generate": {"head": "CausalLM"},
    "js_generate": {"task": "text-generation"},
    "genai_generate": {},
}
TRANSLATORS = {"optimum_generate": {"head": "Seq2SeqLM"}, "js_generate": {"task": "text2text-generation"}}


class Failure(Exception):
    """An error from one of the libraries."""


@pytest.fixture(scope="module")
def ask():
    """Has a job done by the process for its language, which lasts, since the libraries are slow to import."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": os.environ | OFFLINE}
    with ExitStack() as stack:
        python = stack.enter_context(subprocess.Popen([PYTHON, SCRIPTS / "with_python.py"], **pipes))
        node = stack.enter_context(subprocess.Popen(["node", SCRIPTS / "with_javascript.cjs"], **pipes))

        def call(job, folder, **arguments):
            process = node if job.startswith("js_") else python
            print(json.dumps({"job": job, "folder": folder, **arguments}, default=str), file=process.stdin, flush=True)
            line = next(line for line in process.stdout if line.startswith("answer: "))
            if "error" in (answer := json.loads(line.removeprefix("answer: "))):
                raise Failure(answer["error"])
            return answer["result"]

        yield call


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    @cache
    def convert(name, precision=None, **options):
        folder = tmp_path_factory.mktemp("hub")
        assert huggingface.convert_for_hub(name, folder, precision=precision, **options).passed
        return folder

    return convert


@cache
def eager_embeddings():
    given = transformers.AutoTokenizer.from_pretrained(MINILM)(TEXTS, padding=True, return_tensors="pt")
    tokens = transformers.AutoModel.from_pretrained(MINILM)(**given).last_hidden_state
    return torch.nn.functional.normalize((tokens * given.attention_mask[..., None]).sum(1)).detach().numpy()


def eager_texts(name, prompts, **settings):
    """Each prompt is run alone, so that no padding is involved."""
    tokenizer, is_causal = transformers.AutoTokenizer.from_pretrained(name), not is_translator(name)
    kind = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForSeq2SeqLM
    model = kind.from_pretrained(name, dtype=torch.float32)
    for prompt in prompts:
        if isinstance(prompt, list):
            prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        given = tokenizer(prompt, return_tensors="pt")
        (made,) = model.generate(**given, max_new_tokens=NEW_TOKENS, **settings)
        yield tokenizer.decode(made[given.input_ids.shape[1] * is_causal :], skip_special_tokens=True).strip()


def is_translator(name):
    return transformers.AutoConfig.from_pretrained(name).is_encoder_decoder


@pytest.fixture
def generate(ask):
    def call(job, folder, prompts, **settings):
        arguments = (CAUSAL if (folder / "genai_config.json").exists() else TRANSLATORS)[job] | settings
        return [text.strip() for text in ask(job, folder, prompts=prompts, max_new_tokens=NEW_TOKENS, **arguments)]

    return call


def assert_led_to_source(folder, query, file):
    found = debugging.explain(folder, query)
    assert len({match.part for match in found.matches}) == 1, query
    assert file in str(found), query


@pytest.mark.parametrize("job", EMBEDDERS)
@pytest.mark.parametrize("external_data", [False, True])
def test_embeddings_are_eagers(ask, converted, job, external_data):
    found = ask(job, converted(MINILM, external_data=external_data), texts=TEXTS)
    np.testing.assert_allclose(found, eager_embeddings(), atol=1e-5)


@pytest.mark.parametrize("job", EMBEDDERS)
@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8", "int8-dynamic", "int4", "fp8"])
def test_embeddings_at_any_precision_need_no_argument(ask, converted, job, precision):
    found = ask(job, converted(MINILM, precision), texts=TEXTS)
    assert (found * eager_embeddings()).sum(1).min() > (0.95 if precision == "int4" else 0.98)


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", "fp16"), ("int8", "q8"), ("int4", "q4")])
def test_javascript_finds_a_precision_by_its_own_name(ask, converted, precision, dtype):
    folder = converted(MINILM, precision)
    assert ask("js_embed", folder, texts=TEXTS, dtype=dtype) == ask("js_embed", folder, texts=TEXTS)


@pytest.mark.parametrize(
    ("name", "prompts"),
    [(SMOLLM2, TEXTS), (SMOLLM2, CHATS), (SMOLLM2, CHATS[:1]), (GPT2, TEXTS[:1]), (T5, SOURCES[:1]), (T5, SOURCES[1:])],
    ids=["texts", "chats", "chat", "gpt2", "source", "sources"],
)
def test_generated_text_is_eagers(generate, converted, name, prompts):
    """No row of a batch ends early, since transformers.js would go on with it until all have ended."""
    jobs, expected = TRANSLATORS if is_translator(name) else CAUSAL, list(eager_texts(name, prompts))
    assert {job: generate(job, converted(name), prompts) for job in jobs} == dict.fromkeys(jobs, expected)


@pytest.mark.parametrize(("name", "prompts"), [(SMOLLM2, TEXTS), (T5, SOURCES)], ids=["smollm2", "t5"])
def test_optimum_searches_beams_in_bound_buffers(generate, converted, name, prompts):
    found = generate("optimum_generate", converted(name), prompts, num_beams=2, io_binding=True)
    assert found == list(eager_texts(name, prompts, num_beams=2))


@pytest.mark.parametrize(
    ("name", "precision", "prompts", "word"),
    [
        (SMOLLM2, "int4", CHATS[:1], "Paris"),
        (T5, "fp16", SOURCES[:1], "Katze"),
        (T5, "int8", SOURCES[:1], "Katze"),
        (T5, "int8-dynamic", SOURCES[:1], "Katze"),
    ],
)
def test_text_is_generated_at_a_lower_precision(generate, converted, name, precision, prompts, word):
    for job in TRANSLATORS if is_translator(name) else CAUSAL:
        assert word in generate(job, converted(name, precision), prompts)[0], job


def test_speech_is_transcribed_as_in_eager(ask, converted, tmp_path):
    sound = np.sin(np.arange(32_000, dtype=np.float32) ** 1.2 / 40)
    processor, settings = transformers.AutoProcessor.from_pretrained(WHISPER), {"language": "en", "max_new_tokens": 6}
    features = processor(sound, sampling_rate=16_000, return_tensors="pt").input_features
    made = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER).generate(features, **settings)
    expected = processor.batch_decode(made, skip_special_tokens=True)
    np.save(tmp_path / "features.npy", features)
    (tmp_path / "sound.json").write_text(json.dumps(sound.tolist()))
    assert expected[0].strip()
    assert ask("optimum_transcribe", converted(WHISPER), features=tmp_path / "features.npy", **settings) == expected
    assert ask("js_transcribe", converted(WHISPER), sound=tmp_path / "sound.json", **settings) == expected


@pytest.mark.parametrize("head", ["SequenceClassification", "TokenClassification", "QuestionAnswering", "MaskedLM"])
def test_an_encoder_with_a_head_gives_eagers_outputs(ask, converted, tmp_path, head):
    model = save_tiny(tmp_path, "bert", f"AutoModelFor{head}")
    inputs = {"input_ids": [[5, 6, 7], [8, 9, 0]], "attention_mask": [[1, 1, 1], [1, 1, 0]]}
    expected = model(**{name: torch.tensor(one) for name, one in inputs.items()})[0].detach()
    for job, arguments in (("optimum_forward", {"head": head}), ("js_forward", {})):
        np.testing.assert_allclose(ask(job, converted(tmp_path), inputs=inputs, **arguments), expected, atol=1e-4)


@pytest.mark.parametrize("is_generic", [False, True])
def test_a_model_that_this_transformers_saved_is_read_by_the_older_ones(generate, converted, tmp_path, is_generic):
    kind = transformers.PreTrainedTokenizerFast if is_generic else transformers.AutoTokenizer
    (tokenizer := kind.from_pretrained(SMOLLM2)).save_pretrained(tmp_path)
    special = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    save_tiny(tmp_path, "llama", "AutoModelForCausalLM", vocab_size=len(tokenizer), **special)
    expected = list(eager_texts(tmp_path, CHATS))
    assert {job: generate(job, converted(tmp_path), CHATS) for job in CAUSAL} == dict.fromkeys(CAUSAL, expected)


@pytest.mark.parametrize(
    ("kind", "head", "name", "sizes"),
    [
        ("qwen3", "CausalLM", SMOLLM2, {"head_dim": 16}),
        ("t5", "Seq2SeqLM", T5, {"d_kv": 16, "decoder_start_token_id": 0}),
    ],
)
def test_heads_may_have_a_size_of_their_own(generate, converted, tmp_path, kind, head, name, sizes):
    (tokenizer := transformers.AutoTokenizer.from_pretrained(name)).save_pretrained(tmp_path)
    special = {name: getattr(tokenizer, name) for name in ("eos_token_id", "pad_token_id")}
    save_tiny(tmp_path, kind, f"AutoModelFor{head}", vocab_size=len(tokenizer), **special, **sizes)
    jobs, expected = TRANSLATORS if is_translator(name) else CAUSAL, list(eager_texts(tmp_path, TEXTS))
    assert {job: generate(job, converted(tmp_path), TEXTS) for job in jobs} == dict.fromkeys(jobs, expected)


def test_an_error_leads_to_its_line(ask, converted):
    beyond = {"input_ids": [[10**6]], "attention_mask": [[1]]}
    decoding = {"input_ids": [[5]], "attention_mask": [[1]], "decoder_input_ids": [[10**6]]}
    for name, job, arguments, file in [
        (MINILM, "sentence_transformers_embed", {"texts": ["word " * 600], "longest": 600}, "modeling_bert.py"),
        (MINILM, "js_forward", {"inputs": beyond}, "modeling_bert.py"),
        (T5, "optimum_forward", {"head": "Seq2SeqLM", "inputs": decoding}, "modeling_t5.py"),
        (SMOLLM2, "genai_generate", {"prompts": [[10**6, 5]], "max_new_tokens": 1}, "modeling_llama.py"),
    ]:
        with pytest.raises(Failure) as failure:
            ask(job, converted(name), **arguments)
        for path in (converted(name), min(converted(name).glob("onnx/*.onnx"))):
            assert_led_to_source(path, str(failure.value), file)


@pytest.mark.parametrize(
    ("name", "job"),
    [(MINILM, "sentence_transformers_embed"), (T5, "optimum_generate"), (T5, "js_generate"), (GPT2, "genai_generate")],
)
def test_a_profile_leads_to_its_lines(ask, generate, converted, tmp_path, name, job):
    if job in EMBEDDERS:
        ask(job, converted(name), texts=TEXTS, profile=tmp_path / "profile")
    else:
        generate(job, converted(name), TEXTS[:1], profile=tmp_path / "profile")
    events = [event for path in tmp_path.glob("profile*") for event in json.loads(path.read_text())]
    kernels = sorted((event for event in events if event["name"].endswith("_kernel_time")), key=lambda one: one["dur"])
    slowest = {event["args"]["op_name"]: event["name"] for event in kernels}
    assert len(slowest) > 5
    for query in slowest.values():
        assert_led_to_source(converted(name), query, "transformers/")


@pytest.mark.parametrize(
    ("file", "printed"),
    [("embed.py", "(2, 384)"), ("translate.py", "Katze"), ("chat.mjs", "Paris"), ("complete.py", "Paris")],
)
def test_the_manuals_examples_run(converted, tmp_path, file, printed):
    folders = {"minilm": converted(MINILM, "int8"), "t5": converted(T5), "smol": converted(SMOLLM2)}
    for name, folder in (folders | {"node_modules": NODE_MODULES}).items():
        (tmp_path / name).symlink_to(folder)
    (block,) = (one for one in blocks(PAGES["guides/other-runtimes"]) if one.label == file)
    (tmp_path / file).write_text(block.text)
    command = [PYTHON if block.language == "python" else "node", file]
    assert printed in subprocess.check_output(command, cwd=tmp_path, env=os.environ | OFFLINE, text=True)
