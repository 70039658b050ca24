"""The manual's examples for Ray, each as a user would start it. They join the cluster that is running."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import ray
from ray import serve

from tests.cluster.conftest import wait_until
from tests.docs import cast
from tests.docs.pages import PAGES, blocks
from tests.helpers.servers import Server


@pytest.fixture
def environment(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cast.decoder_program().save_asset("decoder.tmk")
    for block in (one for one in blocks(PAGES["reference/clusters"]) if one.label):
        Path(block.label).write_text(block.text.replace("/models", str(tmp_path)))
    return os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}


def test_the_job_runs(environment):
    assert subprocess.check_output([sys.executable, "job.py"], env=environment, text=True).split()[-1] == "2"


@pytest.mark.parametrize("command", [["python", "deploy.py"], ["serve", "run", "serve.yaml"]])
def test_the_model_is_served(environment, command):
    def answers():
        assert started.poll() is None
        with suppress(ConnectionError):
            return Server(8000).ask("/v2/models/decoder/ready").status == 200

    serve.shutdown()
    with subprocess.Popen([Path(sys.executable).with_name(command[0]), *command[1:]], env=environment) as started:
        try:
            wait_until(answers)
            tensor = {"name": "tokens", "datatype": "INT64", "shape": [1, 2], "data": [1, 2]}
            reply = Server(8000).ask("/v2/models/decoder/infer", {"inputs": [tensor]})
            assert reply.json["outputs"][0]["shape"] == [1, 2, 256]
        finally:
            started.kill()
    serve.shutdown()
