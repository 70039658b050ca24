"""What the operator learns, and what a caller does not."""

import pytest
import torch
from torch import nn

from tests.helpers.servers import AS_OPERATOR, OPERATOR_TOKEN, profile_during, running, serving
from tests.serving.models import FAILING_LINE, WORDS, converted, request, values
from tracemark.debugging import report, strip
from tracemark.runtime.pipeline import Pipeline
from tracemark.serving import create_app

INFER = "/v2/models/lookup/infer"


def assert_names_no_source(reply):
    assert not any(secret in reply.body for secret in (b".py", b"private-folder", b"self.table", b"aten.")), reply.body


def test_a_failure_is_logged_and_counted_with_its_line(lookup, caplog):
    with serving(lookup) as server:
        replies = [server.ask(INFER, request([[WORDS]]), {"X-Request-Id": "from-the-proxy"}) for _ in range(2)]
        assert replies[0].status == 500
        assert replies[0].json == {"error": "the model failed on these inputs (request from-the-proxy)"}
        assert "request from-the-proxy failed with 500" in caplog.messages[-1]
        assert f"models.py:{FAILING_LINE}:" in caplog.messages[-1]
        assert server.metric("tracemark_line_failures_total", model="lookup", line=str(FAILING_LINE)) == 2
        assert server.metric("tracemark_requests_total", route="infer", model="lookup", status="500") == 2
        assert_names_no_source(server.ask("/metrics"))


def test_a_stripped_model_needs_its_symbols(lookup, tmp_path):
    strip(lookup, tmp_path / "lookup.tmk", symbols=tmp_path / "lookup.symbols")
    for symbols, counted in ((None, 0), (tmp_path / "lookup.symbols", 1)):
        with serving(tmp_path / "lookup.tmk", symbols=symbols) as server:
            assert server.ask(INFER, request([[WORDS]])).status == 500
            assert server.metric("tracemark_line_failures_total", line=str(FAILING_LINE)) == counted


class Pairs(nn.Module):
    def forward(self, ids):
        return ids.reshape(ids.shape[0], -1, 2) * torch.tensor([1, 2])


@pytest.mark.filterwarnings("ignore:the converted model does not take every size")
def test_the_line_behind_a_condition_is_for_the_operator(tmp_path, caplog):
    converted(Pairs(), torch.zeros(3, 8, dtype=torch.long)).save_asset(tmp_path / "m.tmk")
    line = Pairs.forward.__code__.co_firstlineno + 1
    with serving(tmp_path / "m.tmk") as server:
        reply = server.ask("/v2/models/m/infer", request([[1, 2, 3, 4, 5]]))
        assert (reply.status, "size 5 on axis 1" in reply.json["error"]) == (400, True)
        assert_names_no_source(reply)
        assert f"test_telemetry.py:{line}" in caplog.messages[-1]
        assert server.metric("tracemark_line_failures_total", line=str(line)) == 1


class Pooled(nn.Module):
    def forward(self, ids):
        return torch.max_pool2d(ids[None].float(), 4)


@pytest.mark.filterwarnings("ignore:the converted model does not take every size")
def test_so_is_the_line_behind_a_range(tmp_path, caplog):
    converted(Pooled(), torch.zeros(16, 12, dtype=torch.long)).save_asset(tmp_path / "m.tmk")
    line = Pooled.forward.__code__.co_firstlineno + 1
    with serving(tmp_path / "m.tmk") as server:
        reply = server.ask("/v2/models/m/infer", request([[1] * 3] * 8))
        assert (reply.status, "length at least 4 (request" in reply.json["error"]) == (400, True), reply.body
        assert f"test_telemetry.py:{line}" in caplog.messages[-1]
        assert server.metric("tracemark_line_failures_total", line=str(line)) == 1


def test_failed_loads_are_counted_from_zero(server):
    assert b'tracemark_loads_total{outcome="failed"} 0.0' in server.ask("/metrics").body


def test_a_profile_does_not_hold_up_a_stop(lookup):
    app = create_app(lookup, operator_token=OPERATOR_TOKEN)
    with running(app) as server:
        app.state.stopping.set()
        assert server.ask("/profile?seconds=3600", headers=AS_OPERATOR).status == 409


def test_an_unforeseen_error_stays_in_the_log(server, monkeypatch, caplog):
    monkeypatch.setattr(Pipeline, "run", lambda *arguments: open("/private-folder/weights"))  # noqa: SIM115
    reply = server.ask(INFER, request([[1]]))
    assert (reply.status, "Traceback" in caplog.text, "private-folder" in caplog.text) == (500, True, True)
    assert_names_no_source(reply)


@pytest.mark.parametrize("text", ["a\nERROR forged", "\x1b[2J"])
def test_a_caller_cannot_write_to_the_log(server, caplog, text):
    server.ask(INFER, request([[WORDS]]) | {"id": text})
    server.ask(INFER, {text: 1})
    assert len(caplog.messages) == 2 and all(message.isprintable() for message in caplog.messages)


def test_a_caller_cannot_add_labels(server):
    for path in ("/made-up", "/v2/models/made-up", "/v2/models/lookup/versions/made-up/ready"):
        assert server.ask(path).status == 404
    assert b"made-up" not in server.ask("/metrics").body


def test_live_traffic_gives_a_profile_for_the_report(server, lookup, tmp_path):
    def traffic():
        assert values(server.ask(INFER, request([[1, 2]] * 50)), "total") == [3] * 50
        assert server.ask(INFER, request([[WORDS]])).status == 500

    reply = profile_during(server, "runs=5&model=lookup", traffic)
    assert reply.json["runs"] >= 5
    assert {one["line"] for one in reply.json["lines"]} == {FAILING_LINE, FAILING_LINE + 1}
    (tmp_path / "live.json").write_bytes(reply.body)
    report(lookup, tmp_path / "page.html", profile=tmp_path / "live.json")
    assert "ms a run" in (tmp_path / "page.html").read_text()
    traffic()


@pytest.mark.parametrize(
    ("query", "headers", "status", "cause"),
    [
        ("", {}, 403, "the operator's token"),
        ("runs=0", AS_OPERATOR, 400, "$.runs"),
        ("model=other", AS_OPERATOR, 404, "the server has lookup"),
        ("seconds=0.01", AS_OPERATOR, 409, "lookup ran too seldom"),
    ],
)
def test_refused_profiles(server, query, headers, status, cause):
    reply = server.ask(f"/profile?{query}", headers=headers)
    assert (reply.status, cause in reply.json["error"]) == (status, True)
