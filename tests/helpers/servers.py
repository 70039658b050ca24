"""Runs an app of `tracemark.serving` on loopback, and asks it things."""

import http.client
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from tracemark.serving import create_app

OPERATOR_TOKEN = "for-the-operator"
AS_OPERATOR = {"Authorization": f"Bearer {OPERATOR_TOKEN}"}


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class Server:
    port: int

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def send(self, path, body=None, headers=None):
        """Gives the connection, on which the reply is still to be read."""
        connection = http.client.HTTPConnection(self.address, timeout=120)
        content = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request("GET" if body is None else "POST", path, content, headers or {})
        return connection

    def ask(self, path, body=None, headers=None):
        return reply_on(self.send(path, body, headers))

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.ask("/metrics", headers=AS_OPERATOR).body.decode())
        samples = (one for family in families for one in family.samples if one.name == name)
        return sum(one.value for one in samples if labels.items() <= one.labels.items())


def reply_on(connection):
    with closing(connection):
        reply = connection.getresponse()
        return Reply(reply.status, reply.headers, reply.read())


def profile_during(server, query, traffic):
    """Gives the reply to a request for a profile, calling `traffic` again and again until that comes."""
    with ThreadPoolExecutor(1) as operator:
        asked = operator.submit(server.ask, f"/profile?seconds=100&{query}", headers=AS_OPERATOR)
        wait_until(lambda: (traffic(), asked.done())[1])
        return asked.result()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def serving(artifact, **options):
    return running(create_app(artifact, **{"threads": 1, "operator_token": OPERATOR_TOKEN} | options))


@contextmanager
def running(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, ws="none", lifespan="on"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        port = listener.getsockname()[1]
        thread.start()
        try:
            wait_until(lambda: server.started or not thread.is_alive())
            assert server.started
            yield Server(port)
        finally:
            server.should_exit = True
            thread.join()
