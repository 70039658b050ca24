"""Runs the app of `tracemark.serving` as a Ray Serve deployment. It needs the extra `ray`."""

import asyncio
import math
import os
from collections.abc import Mapping
from contextlib import AsyncExitStack, nullcontext
from http import HTTPStatus
from pathlib import Path
from typing import Any

from tracemark.errors import UsageError
from tracemark.runtime.text.sampling import is_count
from tracemark.support.dependencies import naming_missing_extra
from tracemark.support.files import PathLike, path_text

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")

with naming_missing_extra("ray"):
    import ray
    from prometheus_client.parser import text_string_to_metric_families
    from ray import serve
    from starlette.applications import Starlette
    from starlette.requests import Request
    from starlette.responses import Response
    from starlette.routing import Route

    from tracemark.serving.app import create_app
    from tracemark.serving.failures import Refused
    from tracemark.serving.guards import read_token

__all__ = ["deployment", "from_config"]

_DEFAULTS = dict(create_app.__kwdefaults__ or {})
_TOKENS = ("token", "operator_token")
_OPTIONS = sorted(f"{name}_file" if name in _TOKENS else name for name in _DEFAULTS)
_PATHS = ("symbols", *(f"{name}_file" for name in _TOKENS))

_WANTED_REQUESTS = 8
"""The requests per replica that autoscaling aims at. Ray's default of 2 would add replicas before any batch formed."""
_REPORT_SECONDS = 2


def deployment(
    artifact: PathLike, *, replicas: int | tuple[int, int] = 1, cpus: float = 1, gpus: float = 0, **options: Any
) -> serve.Application:
    """Return an application for `ray.serve.run`, in which each replica serves the artifact as `tracemark serve` does.

    `replicas` is their number, or the fewest and the most between which Ray follows the load. Each reserves `cpus` and
    `gpus`, and by default has a thread for each of its CPUs. Every node must have the artifact at the same path.

    `options` are those of `create_app`, except that the tokens are given as `token_file` and `operator_token_file`,
    since Ray shows a deployment's arguments to all who can see the cluster.
    """
    if unknown := options.keys() - _OPTIONS:
        raise UsageError(
            f"there is no option {min(unknown)!r}; choose from replicas, cpus, gpus, {', '.join(_OPTIONS)}"
        )
    for name, amount in (("cpus", cpus), ("gpus", gpus)):
        if type(amount) not in (int, float) or not 0 <= amount < math.inf:
            raise UsageError(f"{name} must be a number that is not negative, not {amount!r}")
    options |= {name: _absolute(options[name]) for name in _PATHS if options.get(name) is not None}
    queue = (_DEFAULTS | options)["max_queue"]
    if not is_count(queue) or not queue:
        raise UsageError(f"max_queue must be a positive int, not {queue!r}")
    configured = serve.deployment(
        name="model",
        ray_actor_options={"num_cpus": cpus, "num_gpus": gpus},
        # Requests wait in the replica, where they can be batched, and not in front of it.
        max_ongoing_requests=queue,
        max_queued_requests=queue,
        backpressure_config={"status_code": int(HTTPStatus.TOO_MANY_REQUESTS), "retry_after_s": 1},
        **_scaling(replicas, queue),
    )(serve.ingress()(_Replica))
    may_be_several = (replicas if isinstance(replicas, int) else replicas[1]) > 1
    return configured.bind(_absolute(artifact), may_be_several, options)


def from_config(args: Mapping[str, Any]) -> serve.Application:
    """Call `deployment` with the `args` of a Ray Serve config, whose `import_path` names this function."""
    if "artifact" not in args:
        raise UsageError("the application's args need an artifact, which is the path of the model to serve")
    return deployment(**args)


def _absolute(path: PathLike) -> str:
    return str(Path(path_text(path)).absolute())


def _scaling(replicas: object, queue: int) -> dict[str, Any]:
    match replicas:
        case int(count) if is_count(count) and count:
            return {"num_replicas": count}
        case [int(fewest), int(most)] if is_count(fewest) and max(fewest, 1) <= most:
            wanted = min(_WANTED_REQUESTS, queue / 2)
            limits = {"min_replicas": fewest, "initial_replicas": max(fewest, 1), "max_replicas": most}
            return {"autoscaling_config": {**limits, "target_ongoing_requests": wanted}}
    raise UsageError(f"replicas must be a positive int, or the fewest and the most, as in (1, 4), not {replicas!r}")


class _Replica:
    """One process's copy of the app. Ray sends it requests once the model has loaded and run."""

    async def __init__(self, artifact: str, may_be_several: bool, options: dict[str, Any]) -> None:  # type: ignore[misc]
        self._may_be_several, self._running = may_be_several, AsyncExitStack()
        for name in _TOKENS:
            options[name] = read_token(options.pop(f"{name}_file", None))
        # ONNX Runtime would take every core of the node, whatever this replica has reserved.
        cpus = ray.get_runtime_context().get_assigned_resources().get("CPU", 0)
        options["threads"] = options.get("threads") or max(int(cpus), 1)
        self._app = app = create_app(artifact, **options)
        app.state.sequences.check_allowed = self._check_sequence
        app.router.routes.insert(0, Route("/metrics", _refuse_metrics))
        # Ray would run the lifespan itself, but report only that it failed, and not why.
        await self._running.enter_async_context(app.router.lifespan_context(app))
        app.router.lifespan_context = lambda app: nullcontext()
        self._reporting = asyncio.create_task(self._report_metrics())
        self._running.callback(self._reporting.cancel)

    def __serve_build_asgi_app__(self) -> Starlette:
        return self._app

    async def __del__(self) -> None:
        await self._running.aclose()

    def _check_sequence(self) -> None:
        """Refuse a sequence unless this is the only replica. A config can override the number, and change it later."""
        context = serve.get_replica_context()
        if self._may_be_several or context.world_size > 1 or context.rank.rank:
            raise Refused(
                "a sequence needs a deployment with one replica, since its state stays in the replica where it "
                "started, and its next request could go to another",
                HTTPStatus.NOT_IMPLEMENTED,
            )

    async def _report_metrics(self) -> None:
        """Copy the app's metrics to Ray's, which label each with its replica."""
        gauges: dict[str, serve.metrics.Gauge] = {}
        while True:
            for family in text_string_to_metric_families(self._app.state.telemetry.exposition(True).decode()):
                for sample in family.samples if family.name.startswith("tracemark_") else ():
                    if sample.name not in gauges:
                        gauges[sample.name] = serve.metrics.Gauge(
                            sample.name, family.documentation, tuple(sample.labels)
                        )
                    gauges[sample.name].set(sample.value, sample.labels)
            await asyncio.sleep(_REPORT_SECONDS)


async def _refuse_metrics(request: Request) -> Response:
    """Each scrape would reach another replica, and its counters would seem to jump back and forth."""
    raise Refused("under Ray, the metrics of all replicas are on each node's metrics port", HTTPStatus.NOT_FOUND)
