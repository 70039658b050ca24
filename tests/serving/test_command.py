"""`tracemark serve`, as a process that has neither torch nor onnx."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.helpers.servers import Server, reply_on, wait_until
from tests.serving.models import request, values
from tracemark.serving import create_app
from tracemark.serving.guards import read_token
from tracemark.serving.server import run_server

WITHOUT = "import sys; sys.modules.update(dict.fromkeys({})); from tracemark.cli import main; main()"
ROOT = Path(__file__).parents[2]


def command(missing, *arguments):
    return [sys.executable, "-c", WITHOUT.format(missing), "serve", *map(str, arguments)]


def refuses_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_it_serves_and_drains(lookup, tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfsecret\r\n")
    arguments = command(["torch", "onnx"], lookup, "--port", 0, "--token-file", tmp_path / "token")
    headers, body = {"Authorization": "Bearer secret"}, json.dumps(request([[1, 2]])).encode()
    with subprocess.Popen(arguments, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            start, _, port = process.stdout.readline().rpartition(":")
            assert start == "listening on http://127.0.0.1"
            server = Server(int(port))
            assert server.ask("/v2/models/lookup/infer", body).status == 401
            unfinished = server.send("/v2/models/lookup/infer", body[:9], headers | {"Content-Length": len(body)})
            wait_until(lambda: b"tracemark_queued_requests 1" in server.ask("/metrics", None, headers).body)
            process.send_signal(signal.SIGTERM)
            wait_until(lambda: refuses_connections(server.port))
            unfinished.send(body[9:])
            assert values(reply_on(unfinished), "total") == [3]
            assert process.wait(120) == 0
        finally:
            process.kill()


def test_a_missing_extra_is_named(lookup):
    done = subprocess.run(command(["uvicorn"], lookup), cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, "pip install '.[serve]'" in done.stderr) == (1, True), done.stderr


@pytest.mark.parametrize("content", [b"", b" \n", b"one\ntwo\n", b"Bearer secret", b"\xff\xfea"])
def test_a_token_file_without_one_word_is_refused(tracemark, lookup, content):
    Path("token").write_bytes(content)
    status, printed = tracemark("serve", lookup, "--port", 0, "--token-file", "token")
    assert (status, "the token in token must be one word" in printed) == (1, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
def test_token_files_as_editors_and_shells_save_them(tmp_path, encoding):
    (tmp_path / "token").write_bytes(("\ufeff" * ("16" in encoding) + "a+b/c==\r\n").encode(encoding))
    assert read_token(tmp_path / "token") == "a+b/c=="


def test_it_does_not_start_without_a_model_or_a_port(tracemark, lookup):
    Path("m.tmk").write_bytes(lookup.read_bytes()[:100])
    status, printed = tracemark("serve", "m.tmk", "--port", 0)
    assert (status, printed.startswith("error: "), "listening" in printed) == (1, True, False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, printed = tracemark("serve", lookup, "--port", taken.getsockname()[1])
    assert (status, "cannot listen on port" in printed) == (1, True)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_a_load(lookup, close_gate, number):
    gate, urls, before = close_gate(), [], signal.getsignal(number)

    def operator():
        gate.wait_for(1)
        os.kill(os.getpid(), number)
        wait_until(lambda: gate.controls[0].terminate)
        gate.opened.set()

    with ThreadPoolExecutor(1) as thread:
        done = thread.submit(operator)
        run_server(create_app(lookup), "127.0.0.1", 0, False, urls.append)
    assert (done.result(), urls, signal.getsignal(number)) == (None, [], before)


def test_a_request_that_outlasts_the_stop_is_told_so(lookup, close_gate, monkeypatch, caplog):
    monkeypatch.setattr("tracemark.serving.server.DRAIN_SECONDS", 0.01)
    started = []

    def caller(url):
        try:
            gate = close_gate()
            sent = Server(int(url.rpartition(":")[2])).send("/v2/models/lookup/infer", request([[1]]) | {"id": "r7"})
            gate.wait_for(1)
        finally:
            os.kill(os.getpid(), signal.SIGTERM)
        reply = reply_on(sent)
        gate.opened.set()
        return reply

    with ThreadPoolExecutor(1) as thread:
        run_server(create_app(lookup), "127.0.0.1", 0, False, lambda url: started.append(thread.submit(caller, url)))
    reply = started[0].result()
    assert (reply.status, reply.json) == (503, {"error": "the server stopped before it had the answer (request r7)"})
    assert ("request r7 failed with 503" in caplog.text, "Traceback" in caplog.text) == (True, False)
