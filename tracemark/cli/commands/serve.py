"""`tracemark serve` answers requests for an artifact over HTTP."""

import json
from pathlib import Path
from typing import Annotated

import typer

from tracemark.cli.options.common import (
    ArtifactArgument,
    JsonFlag,
    LowMemoryFlag,
    OnnxFallbackFlag,
    ProviderOption,
    SymbolsOption,
    ThreadsOption,
    parse_bytes,
)
from tracemark.support.dependencies import naming_missing_extra


def serve(
    artifact: ArtifactArgument,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any that is free.")] = 8000,
    token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Ask each request for the bearer token in this file.")
    ] = None,
    operator_token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The token for failures by line and for profiles.")
    ] = None,
    max_request_size: Annotated[str, typer.Option(metavar="SIZE", help="A larger request gets 413.")] = "32M",
    max_queue: Annotated[
        int, typer.Option(metavar="N", min=1, help="The most requests that wait or run, and the most sequences.")
    ] = 256,
    idle_seconds: Annotated[float, typer.Option(metavar="N", help="Drop a sequence that is idle this long.")] = 60,
    threads: ThreadsOption = None,
    provider: ProviderOption = None,
    onnx_fallback: OnnxFallbackFlag = False,
    low_memory: LowMemoryFlag = False,
    symbols: SymbolsOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Serve an artifact over HTTP, to Triton's and OpenAI's clients.

    It loads the artifact again when that is replaced, and on SIGTERM it finishes the requests that it has.
    """
    if not host:
        raise typer.BadParameter("it is empty; 0.0.0.0 stands for every address", param_hint="--host")
    most_bytes = parse_bytes(max_request_size, "--max-request-size") or 0
    with naming_missing_extra("serve"):
        from tracemark.serving import create_app
        from tracemark.serving.guards import read_token
        from tracemark.serving.server import run_server

    app = create_app(
        artifact,
        token=read_token(token_file),
        operator_token=read_token(operator_token_file),
        max_request_bytes=most_bytes,
        max_queue=max_queue,
        idle_seconds=idle_seconds,
        threads=threads,
        providers=None if provider is None else [provider],
        onnx_fallback=onnx_fallback,
        low_memory=low_memory,
        symbols=symbols,
    )

    def announce(url: str) -> None:
        print(json.dumps({"url": url}) if as_json else f"listening on {url}", flush=True)

    run_server(app, host, port, token_file is not None, announce)
