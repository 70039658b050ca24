"""A model with state, behind Triton's sequence parameters."""

import numpy as np
import tritonclient.http as triton

from tests.helpers.servers import serving, wait_until
from tests.serving.models import WORDS, request, triton_inputs, values

INFER = "/v2/models/counter/infer"


def test_each_sequence_has_its_own_state(counter):
    with serving(counter) as server, triton.InferenceServerClient(server.address) as client:

        def add(key, word, **flags):
            result = client.infer("counter", triton_inputs(ids=np.array([[word]])), sequence_id=key, **flags)
            return result.as_numpy("sum").item()

        assert [add(1, 5, sequence_start=True), add("1", 20, sequence_start=True)] == [5, 20]
        assert [add(1, 1), add("1", 2), add(1, 1, sequence_end=True)] == [6, 22, 7]
        assert server.metric("tracemark_sequences") == 1
        assert add("1", 3, sequence_start=True, sequence_end=True) == 3
        assert server.metric("tracemark_sequences") == 0


def test_what_is_refused_changes_no_sequence(counter):
    with serving(counter, max_queue=1) as server:
        assert "needs the parameter sequence_id" in server.ask(INFER, request([[1]])).json["error"]
        assert server.ask(INFER, request([[WORDS]], sequence_id=1, sequence_start=True)).status == 500
        assert "sequence 1 is not open" in server.ask(INFER, request([[1]], sequence_id=1)).json["error"]
        assert values(server.ask(INFER, request([[4]], sequence_id=1, sequence_start=True)), "sum") == [4]
        assert server.ask(INFER, request([[1]], sequence_id=2, sequence_start=True)).status == 429
        assert server.ask(INFER, request([[WORDS]], sequence_id=1, sequence_end=True)).status == 500
        assert values(server.ask(INFER, request([[1]], sequence_id=1)), "sum") == [5]


def test_a_sequence_expires_only_while_it_is_idle(counter, close_gate):
    with serving(counter, idle_seconds=0.001) as server:
        gate = close_gate()
        sent = server.send(INFER, request([[4]], sequence_id=1, sequence_start=True))
        gate.wait_for(1)
        assert [server.metric("tracemark_sequences") for _ in range(3)] == [1, 1, 1]
        gate.opened.set()
        assert sent.getresponse().status == 200
        wait_until(lambda: server.metric("tracemark_sequences") == 0)
        assert "idle for 0.001 seconds" in server.ask(INFER, request([[1]], sequence_id=1)).json["error"]
