"""The requests that are turned away."""

import gzip
import json

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from tests.helpers.servers import AS_OPERATOR, reply_on, serving, wait_until
from tests.serving.models import request, triton_inputs, values
from tracemark import UsageError
from tracemark.serving import create_app, guards

INFER = "/v2/models/lookup/infer"
BODY = json.dumps(request([[1, 2]])).encode()


@pytest.fixture(scope="module")
def guarded(lookup):
    with serving(lookup, max_request_bytes=1000, max_queue=2) as server:
        yield server


def test_the_token(lookup):
    with serving(lookup, token="secret") as server:
        for given in ("", "Bearer", "Bearer secre", "Bearer secrets", "Basic secret", "Bearer sécret"):
            reply = server.ask(INFER, BODY, {"Authorization": given})
            assert (reply.status, reply.headers["www-authenticate"]) == (401, "Bearer")
        assert {server.ask(path).status for path in ("/metrics", "/v2", "/v1/models", "/v2/models/lookup", "/x")} == {
            401
        }
        assert {server.ask(path).status for path in ("/v2/health/live", "/v2/health/ready")} == {200}
        proxied = {"Authorization": "bearer  secret", "Host": "models.example", "Origin": "https://app.example"}
        assert [server.ask(INFER, BODY, headers).status for headers in (proxied, AS_OPERATOR)] == [200, 200]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://page.example", "Content-Type": "text/plain"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "page.example:8000"}, 403),
        ({"Host": "localhost.page.example"}, 403),
        ({"Host": "127.0.0.1.page.example"}, 403),
        ({"Host": "LocalHost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
    ],
)
def test_web_pages_are_turned_away(guarded, headers, status):
    assert [guarded.ask(INFER, BODY, headers).status, guarded.ask("/metrics", None, headers).status] == [status] * 2


def test_the_size_limit(guarded):
    assert guarded.ask(INFER, BODY.ljust(1000)).status == 200
    # None of the body is sent, so this is answered without it.
    reply = guarded.ask(INFER, b"", {"Content-Length": 1001})
    assert (reply.status, "1,000 bytes" in reply.json["error"]) == (413, True)
    assert guarded.ask(INFER, iter([BODY, b" " * 1000])).status == 413
    assert guarded.ask(INFER, gzip.compress(BODY.ljust(100_000)), {"Content-Encoding": "gzip"}).status == 413


def test_tritons_client_hears_of_the_size_limit(guarded):
    with triton.InferenceServerClient(guarded.address) as client:
        with pytest.raises(InferenceServerException, match=r"\[413\]"):
            client.infer("lookup", triton_inputs(ids=np.zeros((1000, 1000), int)))
        assert client.infer("lookup", triton_inputs(ids=np.array([[4]]))).as_numpy("total") == [4]


def test_encodings(guarded):
    for body, encoding, status in ((BODY, "gzip", 400), (gzip.compress(BODY)[:-4], "gzip", 400), (BODY, "br", 415)):
        assert guarded.ask(INFER, body, {"Content-Encoding": encoding}).status == status


def test_the_queue_limit(guarded, close_gate):
    gate, sent = close_gate(), [guarded.send(INFER, BODY) for _ in range(2)]
    wait_until(lambda: guarded.metric("tracemark_queued_requests") == 2)
    reply = guarded.ask(INFER, BODY)
    assert (reply.status, reply.headers["retry-after"], guarded.ask("/v2/health/ready").status) == (429, "1", 200)
    gate.opened.set()
    assert [values(reply_on(one), "total") for one in sent] == [[3], [3]]
    assert guarded.ask(INFER, BODY).status == 200


def test_a_caller_that_stalls_loses_its_place(guarded, monkeypatch):
    monkeypatch.setattr(guards, "BODY_SECONDS", 0.01)
    assert guarded.ask(INFER, b"{", {"Content-Length": 100}).status == 408
    assert guarded.metric("tracemark_queued_requests") == 0


def test_a_caller_that_leaves_stops_its_work(guarded, close_gate):
    gate, sent = close_gate(), guarded.send(INFER, BODY)
    gate.wait_for(1)
    sent.close()
    wait_until(lambda: gate.controls[0].terminate)
    assert guarded.metric("tracemark_requests_total", status="499") == 1
    assert guarded.metric("tracemark_queued_requests") == 0


@pytest.mark.parametrize(
    "options",
    [
        {"token": ""},
        {"token": "two words"},
        {"operator_token": b"bytes"},
        {"token": "same", "operator_token": "same"},
        {"max_queue": 0},
        {"max_request_bytes": "1M"},
        {"idle_seconds": float("nan")},
        {"threads": 0},
    ],
    ids=str,
)
def test_wrong_options(lookup, options):
    with pytest.raises(UsageError, match="must"):
        create_app(lookup, **options)
