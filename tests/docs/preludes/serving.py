"""The preludes of the pages on serving."""

import threading
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch

from tests.docs import cast
from tests.docs.preludes.registry import assert_near, prelude
from tests.docs.preludes.text import write_sentence_model
from tests.helpers.servers import running
from tracemark.runtime import Model


def keep_calling(server, stopped):
    tokens = {"name": "tokens", "datatype": "INT64", "shape": [1, 2], "data": [1, 2]}
    headers = {"Authorization": f"Bearer {Path('callers').read_text()}"}
    while not stopped.wait(0.005):
        server.ask("/v2/models/decoder/infer", {"inputs": [tokens]}, headers)


@prelude("guides/serving")
def _(names):
    def run_in_background(app, host, port, has_token, announce):
        """On loopback and a free port, whatever the page says. The last server has callers, for its profile."""
        server = stack.enter_context(running(app))
        names["address"] = server.address
        if has_token:
            callers = threading.Thread(target=keep_calling, args=(server, stopped := threading.Event()))
            callers.start()
            stack.callback(lambda: (stopped.set(), callers.join()))

    write_sentence_model()
    with ExitStack() as stack, mock.patch("tracemark.serving.server.run_server", run_in_background):
        yield
    assert_near(names["logits"], cast.decoder()[1](torch.tensor([[1, 2, 3]]))["logits"])
    assert names["vector"] == Model.open("minilm.tmk").embed("A cat sits").tolist()
    assert "ms a run" in Path("report.html").read_text(encoding="utf-8")


@prelude("reference/serving")
def _(names):
    cast.write_decoder()
    yield
