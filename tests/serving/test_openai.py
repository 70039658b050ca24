"""OpenAI's routes, as its client calls them."""

import inspect
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from tests.helpers.huggingface import save_tiny, save_tokenizer
from tests.helpers.servers import Server, profile_during, serving, wait_until
from tracemark import ExecutionError
from tracemark.huggingface import from_pretrained
from tracemark.runtime import Model
from tracemark.runtime.pipeline import Pipeline

TEXTS = ["w7 w8 w9 w10 w11 w12", "w13", "w20 w30 w40"]
MESSAGES = [{"role": "system", "content": "w7"}, {"role": "user", "content": "w8 w9"}]
CONTEXT = 40

# The client says this of its route for completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$", "ignore:the converted model does not take every size")


def client_of(server):
    return openai.OpenAI(base_url=f"http://{server.address}/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private-folder")
    save_tiny(folder, "bert", num_hidden_layers=1)
    save_tokenizer(folder)
    kinds = {"": "Transformer", "pool": "Pooling"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "pool").mkdir()
    (folder / "pool/config.json").write_text('{"word_embedding_dimension": 32, "pooling_mode_mean_tokens": true}')
    from_pretrained(folder).convert().save_asset(folder / "m.tmk")
    with serving(folder / "m.tmk") as server, client_of(server) as client:
        yield client, Model.open(folder / "m.tmk", threads=1)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private-folder")
    settings = {"num_hidden_layers": 1, "max_position_embeddings": CONTEXT, "eos_token_id": None}
    save_tiny(folder, "llama", "AutoModelForCausalLM", **settings)
    save_tokenizer(folder)
    template = "{% for one in messages %}{{ 'w3' if one.role == 'system' else 'w4' }} {{ one.content }} {% endfor %}w5"
    (folder / "chat_template.jinja").write_text(template)
    from_pretrained(folder).convert().save_bundle(folder / "m")
    return folder / "m"


@pytest.fixture(scope="module")
def server(bundle):
    with serving(bundle) as server:
        yield server


@pytest.fixture(scope="module")
def writer(server, bundle):
    with client_of(server) as client:
        yield client, Model.open(bundle, threads=1)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "dimensions": 32}])
def test_embeddings(embedder, options):
    client, model = embedder
    answer = client.embeddings.create(model="m", input=TEXTS, **options)
    np.testing.assert_array_equal([one.embedding for one in answer.data], model.embed(TEXTS))
    assert ([one.index for one in answer.data], answer.usage.prompt_tokens) == ([0, 1, 2], 10)
    assert [one.id for one in client.models.list()] == ["m"] == [client.models.retrieve("m").id]


def test_many_texts_and_many_callers(embedder):
    client, model = embedder
    texts = [" ".join(f"w{(row + at) % 50}" for at in range(row % 9 + 1)) for row in range(400)]
    with ThreadPoolExecutor(8) as callers:
        answers = callers.map(lambda one: client.embeddings.create(model="m", input=one), [texts, *texts[:24]])
        got = [one.embedding for answer in answers for one in answer.data]
    np.testing.assert_allclose(got, model.embed(texts + texts[:24]), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ({"input": ""}, 400, "text 0 is empty"),
        ({"input": []}, 400, "length >= 1"),
        ({"input": [1, 2]}, 400, "input must be text, since token ids"),
        ({"input": [[1, 2]]}, 400, "input must be text, since token ids"),
        ({"input": "w1 " * 2**21}, 413, "a request of text"),
        ({"dimensions": 8}, 400, "dimensions must be 32"),
        ({"extra_body": {"prompt_name": "query"}}, 400, "no prompt named 'query'"),
        ({"model": "other"}, 404, "the server has m"),
    ],
    ids=lambda one: str(one)[:30],
)
def test_refused_embeddings(embedder, options, status, cause):
    with pytest.raises(openai.APIStatusError, match=cause) as raised:
        embedder[0].embeddings.create(**{"model": "m", "input": "w1"} | options)
    assert raised.value.status_code == status
    assert raised.value.request_id in raised.value.body["message"]


def test_an_embedder_does_not_generate(embedder):
    with pytest.raises(openai.NotFoundError, match="m does not generate text"):
        embedder[0].completions.create(model="m", prompt="w1")


def test_a_decoder_runs_before_it_is_ready(bundle, caplog):
    with serving(bundle):
        assert "made-up inputs" not in caplog.text


@pytest.mark.parametrize("route", ["embeddings", "completions"])
def test_a_profile_of_texts(embedder, writer, route):
    client, field = (embedder[0], "input") if route == "embeddings" else (writer[0], "prompt")
    server = Server(client.base_url.port)
    reply = profile_during(server, "runs=4", lambda: getattr(client, route).create(model="m", **{field: TEXTS}))
    assert (reply.json["runs"], reply.json["attributed"] > 0.9) == (4, True)
    assert any("transformers/models/" in one["file_name"] for one in reply.json["lines"])


def test_completions(writer):
    client, model = writer
    answer = client.completions.create(model="m", prompt=TEXTS, frequency_penalty=0, logprobs=None)
    assert [one.text for one in answer.choices] == [model.generate(text, 16) for text in TEXTS]
    assert {one.finish_reason for one in answer.choices} == {"length"}
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (10, 48)


def test_sampling_and_stops(writer):
    client, model = writer
    answer = client.completions.create(model="m", prompt="w7", n=2, seed=3, temperature=1.5, max_tokens=8)
    assert [one.text for one in answer.choices] == model.generate(["w7"] * 2, 8, seed=3, temperature=1.5)
    assert (answer.choices[0].text != answer.choices[1].text, answer.usage.total_tokens) == (True, 17)
    whole = model.generate("w7", 16)
    (choice,) = client.completions.create(model="m", prompt="w7", stop=(stop := whole.split()[2])).choices
    assert (choice.text, choice.finish_reason) == (whole.partition(stop)[0], "stop")


def test_a_chat_runs_to_the_end_of_the_context(writer):
    client, model = writer
    as_parts = [
        {"role": "developer", "content": "w7"},
        {"role": "user", "content": [{"type": "text", "text": "w8 w9"}]},
    ]
    for messages in (MESSAGES, as_parts):
        answer = client.chat.completions.create(model="m", messages=messages)
        assert answer.choices[0].message.content == model.generate(MESSAGES, CONTEXT)
        assert (answer.choices[0].finish_reason, answer.usage.prompt_tokens) == ("length", 6)


def test_streams(writer):
    client, model = writer
    options = {"model": "m", "stream_options": {"include_usage": True}}
    *chunks, last = client.completions.create(prompt="w7", max_tokens=5, stream=True, **options)
    assert "".join(one.choices[0].text for one in chunks) == model.generate("w7", 5)
    assert (len(chunks) > 2, chunks[-1].choices[0].finish_reason, last.usage.total_tokens) == (True, "length", 6)
    with client.chat.completions.stream(messages=MESSAGES, max_completion_tokens=5, **options) as stream:
        message = stream.until_done().current_completion_snapshot.choices[0].message
    assert (message.role, message.content) == ("assistant", model.generate(MESSAGES, 5))


def test_each_request_has_its_own_state(writer):
    client, model = writer
    prompts = [f"w{number} w{number + 1}" for number in range(12)]
    with ThreadPoolExecutor(12) as callers:
        answers = callers.map(lambda one: client.completions.create(model="m", prompt=one).choices[0].text, prompts)
        assert list(answers) == [model.generate(one, 16) for one in prompts]


@pytest.mark.parametrize("stream", [True, False])
def test_a_caller_that_leaves_stops_its_generation(server, close_gate, stream):
    left = server.metric("tracemark_requests_total", status="499")
    gate, sent = close_gate(), server.send("/v1/completions", {"model": "m", "prompt": "w7", "stream": stream})
    gate.wait_for(1)
    sent.close()
    wait_until(lambda: server.metric("tracemark_requests_total", status="499") == left + 1)
    gate.opened.set()
    assert ([one.terminate for one in gate.controls], server.metric("tracemark_queued_requests")) == ([True], 0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt": "w1 " * 50, "stream": True}, "50 tokens, but the model's context is 40"),
        ({"temperature": -1}, "temperature must be"),
        ({"frequency_penalty": 0.5}, "frequency_penalty is not supported"),
        ({"logprobs": 0}, "logprobs is not supported"),
        ({"suffix": "w2"}, "suffix is not supported"),
        ({"extra_body": {"temprature": 1}}, "unknown field `temprature`"),
        ({"n": 10**9}, "at most 16"),
    ],
    ids=lambda one: str(one)[:30],
)
def test_refused_completions(writer, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        writer[0].completions.create(**{"model": "m", "prompt": "w1"} | options)


def test_parameters_that_change_nothing(writer):
    client, model = writer
    idle = {"metadata": {"a": "b"}, "service_tier": "auto", "parallel_tool_calls": True, "prompt_cache_key": "k"}
    idle |= {"tools": [], "tool_choice": "auto", "modalities": ["text"], "top_logprobs": 0, "user": "u", "stop": ""}
    answer = client.chat.completions.create(model="m", messages=MESSAGES, max_tokens=4, **idle)
    assert answer.choices[0].message.content == model.generate(MESSAGES, 4)


def test_negative_settings_as_other_servers_take_them(writer):
    client, model = writer
    answer = client.completions.create(model="m", prompt="w7", seed=-1, temperature=9, extra_body={"top_k": -1})
    assert answer.choices[0].text == model.generate("w7", 16, seed=2**64 - 1, temperature=9, top_k=0)


def test_every_parameter_of_the_client_is_known(server, writer):
    names = set(inspect.signature(writer[0].chat.completions.create).parameters)
    for name in names - {"extra_headers", "extra_query", "extra_body", "timeout"}:
        reply = server.ask("/v1/chat/completions", {"model": "m", "messages": MESSAGES, "max_tokens": 1, name: [[]]})
        assert b"unknown field" not in reply.body


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "assistant", "content": "", "tool_calls": [{"id": "1"}]}, "calls of tools are not supported"),
        ({"role": "tool", "content": "w1", "tool_call_id": "1"}, "calls of tools are not supported"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": {}}]}, "only text is supported as content"),
        ({"role": "user", "content": None}, "a message needs content"),
    ],
    ids=["call", "result", "image", "nothing"],
)
def test_refused_messages(writer, message, cause):
    with pytest.raises(openai.BadRequestError, match=rf"{cause} - at `\$.messages\[2\]`"):
        writer[0].chat.completions.create(model="m", messages=[*MESSAGES, message])


def test_a_stream_that_fails_says_so(writer, monkeypatch):
    def fail(*arguments):
        raise ExecutionError("at secret.py:3")

    monkeypatch.setattr(Pipeline, "run", fail)
    stream = writer[0].completions.create(model="m", prompt="w7", stream=True)
    with pytest.raises(openai.APIError, match=r"^the model failed on these inputs \(request \w+\)$"):
        list(stream)


def test_the_files_of_a_bundle_are_not_needed_again(bundle, writer, tmp_path):
    with serving(shutil.copytree(bundle, tmp_path / "m")) as server, client_of(server) as client:
        shutil.rmtree(tmp_path / "m")
        answer = client.chat.completions.create(model="m", messages=MESSAGES, max_tokens=3)
        assert answer.choices[0].message.content == writer[1].generate(MESSAGES, 3)
