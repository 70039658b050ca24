"""A real Triton server loads the repositories and gives eager's results.

Set TRACEMARK_TRITON to the command that starts a server with the ONNX Runtime back end, such as `tritonserver`.
"""

import copy
import os
import shlex
import socket
import subprocess
import time
import warnings
from contextlib import suppress

import numpy as np
import pytest
import torch
from tritonclient import http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.backends.writers.triton import cases
from tests.helpers import denoising
from tests.helpers.huggingface import save_tiny
from tests.helpers.parity import arrays, assert_same
from tracemark import TracemarkWarning
from tracemark.model_loading import load_converter

COMMAND = os.environ.get("TRACEMARK_TRITON")
pytestmark = pytest.mark.skipif(not COMMAND, reason="needs a Triton server, in TRACEMARK_TRITON")


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return save_tiny(folder, "llama", "AutoModelForCausalLM", num_hidden_layers=11), folder


@pytest.fixture(scope="module")
def client(tmp_path_factory, language_model):
    """A client of one server that has a repository for each case."""
    parent = tmp_path_factory.mktemp("repositories")
    with warnings.catch_warnings(action="ignore", category=TracemarkWarning):
        for case in cases.CASES:
            cases.converted(case)[0].save_triton(parent / case.__name__)
    load_converter(f"hf:{language_model[1]}", False, None).convert().save_triton(parent / "llama")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--allow-grpc=false", "--allow-metrics=false", "--http-address=127.0.0.1", f"--http-port={port}"]
    options += [f"--model-repository={folder}" for folder in parent.iterdir()]
    with (
        subprocess.Popen([*shlex.split(COMMAND), *options]) as server,
        http.InferenceServerClient(f"127.0.0.1:{port}", concurrency=16) as client,
    ):
        try:
            while not is_ready(client):
                assert server.poll() is None, "the server did not load the repositories"
                time.sleep(0.1)
            yield client
        finally:
            server.kill()


def is_ready(client):
    with suppress(ConnectionError):
        return client.is_server_ready()


def tensors(**inputs):
    given = zip(inputs, arrays(list(inputs.values())), strict=True)
    return [
        http.InferInput(name, one.shape, np_to_triton_dtype(one.dtype)).set_data_from_numpy(one) for name, one in given
    ]


def outputs(result):
    return {one["name"]: result.as_numpy(one["name"]) for one in result.get_response()["outputs"]}


def infer(client, model, sequence=0, start=False, **inputs):
    return outputs(client.infer(model, tensors(**inputs), sequence_id=sequence, sequence_start=start))


def test_concurrent_requests_each_get_their_own_rows(client):
    module, calls = cases.converted(cases.scorer)[1], [cases.scored(1 + n % 3, 4 + n % 2) for n in range(48)]
    pending = [client.async_infer("scorer", tensors(ids=ids, weight=weight[:, None])) for ids, weight in calls]
    for call, request in zip(calls, pending, strict=True):
        got = outputs(request.get_result())
        assert_same([got["scores"], got["best"][:, 0]], arrays(module(*call)))
    assert "dynamic_batching" in client.get_model_config("scorer")


def test_scalars_have_one_axis_and_mixed_rows_are_not_batched(client):
    x = torch.randn(100, 4)
    got = infer(client, "centred", x=x, scale=torch.tensor([3.0]))
    assert_same([got["centred"], got["total"]], arrays([(x - x.mean(0)) * 3, x.sum()[None]]))
    assert "dynamic_batching" not in client.get_model_config("centred")


@pytest.mark.parametrize("rows", [1, 5])
@torch.no_grad()
def test_ensembles_match_eager(client, rows):
    x = torch.randn(rows, 4)
    got, want = infer(client, "layers", x=x), cases.converted(cases.layers)[1](x, None)
    assert_same([got[name] for name in want], arrays(want))
    for model, head in zip(("two_heads", "two_heads.tag"), cases.converted(cases.two_heads)[1].values(), strict=True):
        assert_same([infer(client, model, input=x)["output"]], arrays(head(x)))
    x, text = denoising.noise(rows)
    assert_same(
        [infer(client, "sampler", x=x, text=text)["output"]], arrays(cases.converted(cases.sampler)[1](x, text))
    )


@pytest.mark.parametrize("case", [cases.memory, cases.remembering])
def test_each_sequence_has_its_own_state(client, case):
    modules = {sequence: copy.deepcopy(cases.converted(case)[1]) for sequence in (1, 2, 3)}
    for step in range(4):
        for sequence, module in modules.items():
            x = torch.randn(2)
            assert_same([infer(client, case.__name__, sequence, step == 0, x=x)["output"]], arrays(module(x)))


def test_a_cache_starts_empty_and_outlasts_a_failed_request(client):
    x = torch.randn(3, 6, 4)
    assert_same([infer(client, "appending", 1, True, x=x[:, :2])["output_0"]], arrays(x[:, :2].sum(1)))
    with pytest.raises(InferenceServerException):
        infer(client, "appending", 1, x=torch.randn(2, 1, 4))
    assert_same([infer(client, "appending", 1, x=x[:, 2:])["output_0"]], arrays(x.sum(1)))


def test_the_caller_passes_a_state_that_entry_points_share(client):
    module = cases.Memory()
    state = {name: one.clone().reshape(-1) for name, one in module.named_buffers()}
    for model in ("shared_state", "shared_state.again", "shared_state"):
        got = infer(client, model, x=(x := torch.randn(2)), **state)
        assert_same([got["output"]], arrays(module(x)))
        state = {name: np.array(got[f"{name}_updated"]) for name in state}


@torch.no_grad()
def test_a_language_model_decodes_with_its_cache_in_the_server(client, language_model):
    ids, model = torch.randint(3, 20, (1, 7)), language_model[0]
    for start, end in ((0, 4), (4, 5), (5, 7)):
        mask = torch.ones(1, end, dtype=torch.long)
        got = infer(client, "llama", 9, start == 0, input_ids=ids[:, start:end], attention_mask=mask)
        assert_same([got["logits"].reshape(-1)], arrays(model(ids[:, :end]).logits[0, -1]), atol=1e-4)
