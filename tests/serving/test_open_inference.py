"""The Open Inference Protocol, as NVIDIA's client speaks it."""

import json

import ml_dtypes
import numpy as np
import pytest
import torch
import tritonclient.http as triton
from torch import nn
from tritonclient.utils import InferenceServerException

import tracemark
from tests.helpers.servers import serving
from tests.serving.models import Lookup, converted, request, triton_inputs, values

INFER = "/v2/models/lookup/infer"
IDS = np.array([[1, 2], [3, 4], [5, 6]])


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as client:
        yield client


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("lookup") and client.is_model_ready("lookup", "1")
    assert not client.is_model_ready("other") and not client.is_model_ready("lookup", "2")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert [one["name"] for one in client.get_model_repository_index()] == ["lookup"]
    metadata = client.get_model_metadata("lookup")
    assert metadata["inputs"] == [{"name": "ids", "datatype": "INT64", "shape": [-1, -1]}]
    assert metadata["outputs"][0] == {"name": "vectors", "datatype": "FP32", "shape": [-1, -1, 4]}
    assert client.get_model_config("lookup")["input"] == [{"name": "ids", "data_type": "TYPE_INT64", "dims": [-1, -1]}]
    assert "sequence_batching" not in client.get_model_config("lookup")


def test_the_config_tells_of_sequences(counter):
    with serving(counter, idle_seconds=2.5) as server:
        config = server.ask("/v2/models/counter/config").json
    assert config["sequence_batching"] == {"max_sequence_idle_microseconds": 2_500_000}


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary", [True, False])
def test_all_outputs(client, binary, compression):
    inputs = triton_inputs(binary, ids=IDS)
    result = client.infer("lookup", inputs, request_id="r7", request_compression_algorithm=compression, priority=1)
    np.testing.assert_array_equal(result.as_numpy("vectors"), IDS[..., None].repeat(4, 2).astype("f4"), strict=True)
    assert result.as_numpy("total").tolist() == [3, 7, 11]
    assert (result.get_response()["id"], result.get_response()["model_name"]) == ("r7", "lookup")


def test_chosen_outputs_in_either_form(client):
    wanted = [triton.InferRequestedOutput("total", False), triton.InferRequestedOutput("vectors", True)]
    result = client.infer("lookup", triton_inputs(ids=IDS), "1", wanted)
    assert result.get_output("total")["data"] == [3, 7, 11]
    assert result.as_numpy("vectors")[:, :, 3].tolist() == IDS.tolist()
    assert client.infer("lookup", triton_inputs(ids=IDS), outputs=wanted[:1]).as_numpy("vectors") is None


def test_an_empty_batch(client):
    assert client.infer("lookup", triton_inputs(ids=IDS[:0])).as_numpy("vectors").shape == (0, 2, 4)


@pytest.mark.parametrize(
    ("model", "output", "status", "cause"),
    [
        ("other", triton.InferRequestedOutput("total"), "404", "the server has lookup"),
        ("lookup", triton.InferRequestedOutput("sum"), "400", "the model gives vectors, total"),
        ("lookup", triton.InferRequestedOutput("total", class_count=2), "400", "classification"),
    ],
)
def test_the_client_shows_the_cause(client, model, output, status, cause):
    with pytest.raises(InferenceServerException, match=cause) as raised:
        client.infer(model, triton_inputs(ids=IDS), outputs=[output])
    assert raised.value.status() == status


def tensor(**changes):
    return {"inputs": [{"name": "ids", "datatype": "INT64", "shape": [1, 2], "data": [1, 2]} | changes]}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "it is empty"),
        (b"{'inputs': []}", "not JSON: Expecting property name enclosed in double quotes: line 1 column 2"),
        (b'{"inputs": [{"name": "\xff"}]}', "not JSON in UTF-8, at byte 22"),
        (tensor(datatype="FP32", data=[1, np.nan]) | {"id": "\ud83d"}, "half of a surrogate pair"),
        (tensor(shape=[2, 3], data=[[1, 2], [3, 4], [5, 6]]), "its lists have the shape [3, 2], and not [2, 3]"),
        (b'{"inputs": [{"data": ' + b"[" * 100_000, "malformed"),
        (b'{"inputs": NaN, "x": ' + b"[" * 100_000, "malformed"),
        ({"ids": [[1]]}, "unknown field `ids`"),
        ({"inputs": []}, "'ids' is missing"),
        ({"inputs": tensor()["inputs"] * 2}, "given twice"),
        (tensor(name="words"), "no input named 'words'"),
        (tensor(shape=[2]), "has rank 1"),
        (tensor(shape=[-1, 2]), "$.inputs[0].shape[0]"),
        (tensor(shape=[10**18, 10**18]), "it has 2 values"),
        (tensor(shape=[0, 10**30], data=[]), "'ids' cannot be read"),
        (tensor(datatype="BYTES"), "the datatypes are BOOL"),
        (tensor(datatype="INT32"), "has dtype int32, but int64 is expected"),
        (tensor(data=[1, 2.5]), "got `float`"),
        (tensor(data=[1, "2"]), "got `str`"),
        (tensor(data=[1, None]), "got `null`"),
        (tensor(data=[1, 2**63]), "cannot be read as INT64"),
        (tensor(datatype="FP32", data=[1, 1e300]), "overflow"),
        (tensor(data=[[1, 2], []]), "rows differ in length"),
        (tensor(data=None), "either data or"),
        (tensor(data=None, parameters={"binary_data_size": 16}), "it has 0 bytes"),
        (tensor(parameters={"shared_memory_region": "r"}), "shared_memory_region"),
        (tensor() | {"parameters": {"sequence_id": 1.5}}, "sequence_id"),
    ],
    ids=lambda one: str(one)[-30:],
)
def test_a_malformed_request_is_told_the_cause(server, body, cause):
    reply = server.ask(INFER, body)
    assert (reply.status, cause in reply.json["error"]) == (400, True), reply.body
    assert reply.headers["x-request-id"] in reply.json["error"]


@pytest.mark.parametrize(
    "body",
    [
        tensor(parameters=None) | dict.fromkeys(("id", "parameters", "outputs")),
        tensor(parameters={"content_type": "np"}) | {"outputs": [{"name": "total", "parameters": None}]},
        tensor() | {"model_name": "lookup"},
        tensor(data=[[[1], [2]]]),
        json.dumps(tensor()).encode("utf-8-sig"),
    ],
    ids=["nulls", "other parameters", "KServe's", "axes of one", "byte order mark"],
)
def test_requests_as_other_clients_write_them(server, body):
    assert values(server.ask(INFER, body), "total") == [3]


@pytest.mark.parametrize(("length", "cause"), [(0, "8 bytes follow"), (9, "the body has"), ("x", "not a number")])
def test_binary_data_must_add_up(server, length, cause):
    text = json.dumps(tensor()).encode()
    headers = {"Inference-Header-Content-Length": length if length == "x" else len(text) + length}
    reply = server.ask(INFER, text + bytes(8), headers)
    assert (reply.status, cause in reply.json["error"]) == (400, True), reply.body


def test_other_routes_and_methods(server):
    assert (server.ask("/v3").status, server.ask(INFER).status) == (404, 405)
    assert "takes POST, and not GET" in server.ask(INFER).json["error"]
    assert "does not embed" in server.ask("/v1/embeddings", {"model": "lookup", "input": "a"}).json["error"]["message"]


class Dtypes(nn.Module):
    def forward(self, flags, half, brain, wide, single, scratch):
        scratch += 1
        return {"not": ~flags, "halves": half.flip(0), "brains": brain.flip(0), "next": wide + 1, "log": single.log()}


@pytest.mark.filterwarnings("ignore:m has fp16 ops")
def test_dtypes_and_an_input_that_is_written_to(tmp_path):
    dtypes = torch.bool, torch.float16, torch.bfloat16, torch.int64, torch.float32, torch.int32
    converted(Dtypes(), *(torch.ones(3, dtype=one) for one in dtypes), dynamic_shapes=None).save_asset(
        tmp_path / "m.tmk"
    )
    arrays = {
        "flags": np.array([True, False, True]),
        "half": np.array([1.5, 2, 3], "f2"),
        "wide": np.array([2**62, -1, 0]),
        "single": np.array([0, np.nan, np.inf], "f4"),
        "scratch": np.array([1, 2, 3], "i4"),
    }
    brain = triton.InferInput("brain", [3], "BF16").set_data_from_numpy(np.array([1.5, 2, 3], "f4"))
    with serving(tmp_path / "m.tmk") as server, triton.InferenceServerClient(server.address) as client:
        for binary in (True, False):
            names = [one["name"] for one in client.get_model_metadata("m")["outputs"]]
            wanted = [triton.InferRequestedOutput(name, binary or name == "brains") for name in names]
            inputs = triton_inputs(True, half=arrays["half"]) + triton_inputs(binary, **_without(arrays, "half"))
            result = client.infer("m", [*inputs, brain], outputs=wanted)
            assert result.as_numpy("not").tolist() == [False, True, False]
            assert result.as_numpy("halves").tolist() == [3, 2, 1.5]
            assert result.as_numpy("brains").astype(ml_dtypes.bfloat16).tolist() == [3, 2, 1.5]
            assert result.as_numpy("next").tolist() == [2**62 + 1, 0, 1]
            assert result.as_numpy("scratch").tolist() == [2, 3, 4]
            np.testing.assert_array_equal(result.as_numpy("log"), [-np.inf, np.nan, np.inf])


def _without(arrays, name):
    return {key: one for key, one in arrays.items() if key != name}


def test_each_entry_point_is_a_model(tmp_path):
    converter, example = tracemark.Converter(), (torch.zeros(1, 2, dtype=torch.long),)
    converter.add_pytorch_module(Lookup(2).eval(), example, entrypoint_name="double")
    converter.add_pytorch_module(Lookup().eval(), example).convert().save_bundle(tmp_path / "two")
    with serving(f"{tmp_path}/two/") as server:
        assert sorted(one["name"] for one in server.ask("/v2/repository/index", b"").json) == ["two", "two.double"]
        for name, total in (("two", 3), ("two.main", 3), ("two.double", 6)):
            assert values(server.ask(f"/v2/models/{name}/infer", request([[1, 2]])), "total") == [total]
