import threading
from collections import Counter as Tally
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import numpy as np
import openai
import pytest
import ray
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from ray import serve

from tests.cluster.conftest import METRICS_PORT, TOKEN, wait_until
from tests.helpers.huggingface import save_tiny, save_tokenizer
from tests.helpers.servers import Server
from tests.serving.models import WORDS, Counter, Lookup, converted, request, triton_inputs, values
from tracemark import UsageError
from tracemark.model_loading import load_converter
from tracemark.runtime import Model
from tracemark.serving.ray import deployment, from_config

SERVER = Server(8000)
INFER = "/v2/models/m/infer"


@pytest.fixture
def deploy(cluster, tmp_path):
    """Deploys a module as the model `m`."""

    def run(module, route_prefix="/", **options):
        converted(module).save_asset(tmp_path / "m.tmk")
        serve.run(deployment(tmp_path / "m.tmk", **options), route_prefix=route_prefix)

    yield run
    serve.delete("default")


def replicas():
    """The actors of the replicas that are alive."""
    actors = ray.util.list_named_actors(all_namespaces=True)
    return {one["name"]: ray.get_actor(**one) for one in actors if one["name"].startswith("SERVE_REPLICA")}


def running():
    return serve.status().applications["default"].deployments["model"].replica_states.get("RUNNING", 0)


def samples(name):
    reply = Server(METRICS_PORT).ask("/metrics", headers={"Authorization": f"Bearer {TOKEN}"})
    assert reply.status == 200
    families = text_string_to_metric_families(reply.body.decode())
    return [one for family in families for one in family.samples if one.name == f"ray_{name}"]


@contextmanager
def load(clients=4):
    """Sends requests until the block ends. Yields a tally of the scales that answered, and of each other status."""
    tally, stop, numbers = Tally(), threading.Event(), count()

    def ask():
        while not stop.wait(0.02):
            ids = [1 + next(numbers) % (WORDS - 1), 1]
            reply = SERVER.ask(INFER, request([ids]))
            tally[f"scale {values(reply, 'total')[0] / sum(ids):g}" if reply.status == 200 else reply.status] += 1

    with ThreadPoolExecutor(clients) as threads:
        asking = [threads.submit(ask) for _ in range(clients)]
        try:
            yield tally
        finally:
            stop.set()
        for one in asking:
            one.result()


def wait_for_more(tally, key, more=50):
    enough = tally[key] + more
    wait_until(lambda: tally[key] >= enough)


def test_one_replica_is_the_same_app(deploy, tmp_path):
    (tmp_path / "token").write_text("secret\n")
    deploy(Counter(), route_prefix="/count", cpus=2, token_file=tmp_path / "token", max_request_bytes=1000)
    headers = {"Authorization": "Bearer secret"}
    with triton.InferenceServerClient(f"{SERVER.address}/count") as client:
        assert client.is_server_ready()
        for step, total in enumerate((3, 6, 9)):
            inputs = triton_inputs(ids=np.array([[1, 2]]))
            # The client adds to the headers that it is given.
            result = client.infer("m", inputs, sequence_id=7, sequence_start=not step, headers=dict(headers))
            assert result.as_numpy("sum") == total
    bodies = [(request([[1]]), {}), (b" " * 2000, headers), (b"{", headers)]
    assert [SERVER.ask(f"/count{INFER}", *one).status for one in bodies] == [401, 413, 400]
    assert SERVER.ask("/count/metrics", headers=headers).status == 404

    reply = SERVER.ask(f"/count{INFER}", request([[WORDS]], sequence_id=7), headers)
    assert reply.status == 500 and b"models.py" not in reply.body
    wait_until(lambda: samples("tracemark_line_failures_total"))
    assert samples("tracemark_line_failures_total")[0].labels["file"].endswith("models.py")

    (actor,) = replicas().values()
    served = lambda _: serve.get_replica_context().servable_object._app.state.served  # noqa: E731
    assert ray.get(actor.__ray_call__.remote(lambda one: served(one).current.options.threads)) == 2


def test_replicas_outlast_a_kill_and_a_new_model(deploy, tmp_path):
    deploy(Lookup(), replicas=2)
    with load() as tally:
        wait_for_more(tally, "scale 1")
        name, actor = next(iter(replicas().items()))
        ray.kill(actor)
        wait_for_more(tally, "scale 1")
        wait_until(lambda: len(replicas().keys() - {name}) == running() == 2)
    # Ray does not repeat the requests that the replica had.
    assert tally.keys() <= {"scale 1", 500} and tally[500] <= 4, tally

    with load() as tally:
        converted(Lookup(3)).save_asset(tmp_path / "m.tmk")
        wait_until(lambda: [one.value for one in loads("loaded") if one.labels["replica"] not in name] == [2, 2])
        (tmp_path / "m.tmk").write_bytes(b"damaged")
        old = tally["scale 1"]
        wait_until(lambda: len(loads("failed")) == 2)
        wait_for_more(tally, "scale 3")
    assert tally.keys() == {"scale 1", "scale 3"} and tally["scale 1"] == old, tally


def loads(outcome):
    return [one for one in samples("tracemark_loads_total") if one.labels["outcome"] == outcome]


def test_replicas_follow_the_load(deploy):
    deploy(Lookup(), replicas=(1, 2), max_queue=2)
    assert running() == 1
    with load(clients=4) as tally:
        wait_until(lambda: running() == 2)
    assert tally.keys() <= {"scale 1", 429}, tally


@pytest.mark.parametrize("overridden", [False, True])
def test_several_replicas_refuse_sequences(deploy, tmp_path, overridden):
    if overridden:
        converted(Counter()).save_asset(tmp_path / "m.tmk")
        bound = deployment(tmp_path / "m.tmk")._bound_deployment
        serve.run(bound.options(num_replicas=2).bind(*bound.init_args))
    else:
        deploy(Counter(), replicas=(1, 2))
    for starts in (True, False) * 4:
        reply = SERVER.ask(INFER, request([[1]], sequence_id=1, sequence_start=starts))
        assert reply.status == 501 and "needs a deployment with one replica" in reply.json["error"]


def test_replicas_stream_text(deploy, tmp_path):
    save_tiny(tmp_path, "llama", "AutoModelForCausalLM")
    save_tokenizer(tmp_path)
    load_converter(f"hf:{tmp_path}", False, None).convert(check=False).save_asset(tmp_path / "m.tmk")
    serve.run(from_config({"artifact": str(tmp_path / "m.tmk"), "replicas": 2}))
    with openai.OpenAI(base_url=f"http://{SERVER.address}/v1", api_key="none") as client:
        chunks = list(client.completions.create(model="m", prompt="w5 w6", max_tokens=8, temperature=0, stream=True))
    assert len(chunks) > 2
    assert "".join(one.choices[0].text for one in chunks) == Model.open(tmp_path / "m.tmk").generate("w5 w6", 8)


def test_a_damaged_artifact_fails_the_deployment_with_its_cause(deploy, tmp_path):
    (tmp_path / "m.tmk").write_bytes(b"TMKA")
    with pytest.raises(RuntimeError, match="Failed to update"):
        serve.run(deployment(tmp_path / "m.tmk"))
    assert "m.tmk is cut short" in serve.status().applications["default"].deployments["model"].message


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"replicas": 0}, "replicas must"),
        ({"replicas": [3, 2]}, "replicas must"),
        ({"replicas": "2"}, "replicas must"),
        ({"cpus": -1}, "cpus must"),
        ({"max_queue": 0}, "max_queue must"),
        ({"token": "secret"}, "no option 'token'.*token_file"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(args, message):
    with pytest.raises(UsageError, match=message):
        from_config({"artifact": "m.tmk", **args})
