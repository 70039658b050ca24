"""A real Ray cluster on this machine. `make cluster` runs these tests, in a network that has only loopback."""

import os
import secrets
import socket
import time

import pytest

IS_WANTED = bool(os.environ.get("TRACEMARK_CLUSTER"))
collect_ignore_glob = [] if IS_WANTED else ["test_*.py"]

METRICS_PORT = 8080
TOKEN = secrets.token_hex()
"""The cluster's own token. Without one, Ray would write one to the user's home."""
PATIENCE = (
    "RAY_raylet_start_wait_time_s",
    "RAY_worker_register_timeout_seconds",
    "RAY_health_check_failure_threshold",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S",
)


def wait_until(condition):
    """Asking the cluster costs it work, and a new process can take long to start."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


@pytest.fixture(scope="package")
def cluster():
    import ray
    from ray import serve

    # Ray listens on every interface, and probes outside addresses to find its own.
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run these tests with `make cluster`"
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_TOKEN=TOKEN, RAY_enable_worker_prestart="0")
    # On a busy machine, Ray would take a slow process for a dead one.
    os.environ.update(dict.fromkeys(PATIENCE, "600"))
    ray.init(
        address="local",
        num_cpus=4,
        include_dashboard=False,
        object_store_memory=2**28,
        _node_ip_address="127.0.0.1",
        _metrics_export_port=METRICS_PORT,
    )
    yield
    serve.shutdown()
    ray.shutdown()
