"""`tracemark run` runs an artifact once, and can find where a NaN or an infinity arose."""

from pathlib import Path
from typing import Annotated

import typer

from tracemark.cli.options.common import (
    ArtifactArgument,
    EntrypointOption,
    InputsOption,
    JsonFlag,
    LowMemoryFlag,
    OnnxFallbackFlag,
    ProviderOption,
    SourceRootsOption,
    SymbolsOption,
    ThreadsOption,
    asking_for_inputs,
    refuse_other_file,
)
from tracemark.cli.terminal import show, show_json


def run(
    artifact: ArtifactArgument,
    inputs: InputsOption = None,
    texts: Annotated[
        list[str] | None,
        typer.Option(
            "--text", metavar="TEXT", help="Embed, continue or classify this, in place of arrays. Repeatable."
        ),
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Give each text to a chat model as a user's message.")] = False,
    max_new_tokens: Annotated[int | None, typer.Option(min=0, metavar="N", help="The most tokens to generate.")] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, metavar="T", help="Sample tokens at this temperature. 0 is greedy.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, metavar="N", help="Make sampling repeatable.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="PATH", help="Write the outputs to an .npz or .npy file.")
    ] = None,
    check_finite: Annotated[
        bool, typer.Option("--check-finite", help="Name the op where the first harmful NaN or infinity arose.")
    ] = False,
    entrypoint: EntrypointOption = None,
    threads: ThreadsOption = None,
    low_memory: LowMemoryFlag = False,
    provider: ProviderOption = None,
    onnx_fallback: OnnxFallbackFlag = False,
    no_engines: Annotated[
        bool, typer.Option("--no-engines", help="Run an asset's ONNX even if its TensorRT engines can run here.")
    ] = False,
    symbols: SymbolsOption = None,
    source_roots: SourceRootsOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Run an artifact once, on arrays or on text.

    Exits with 1 if --check-finite finds a harmful value.
    """
    loading = {"--low-memory": low_memory, "--provider": provider is not None, "--onnx-fallback": onnx_fallback}
    if check_finite and (flag := next(filter(loading.get, loading), None)):
        message = "--check-finite runs a graph on the CPU, one op at a time, and has no use for it"
        raise typer.BadParameter(message, param_hint=flag)
    if onnx_fallback and no_engines:
        raise typer.BadParameter("--no-engines always runs the ONNX; give one of them", param_hint="--onnx-fallback")
    settings = {"max_new_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
    settings = {name: value for name, value in settings.items() if value is not None}
    generating = [f"--{name.replace('_', '-')}" for name in (*settings, *["chat"] * chat)]
    if generating and not texts:
        raise typer.BadParameter("it needs --text", param_hint=generating[0])
    if texts and (inputs or check_finite):
        raise typer.BadParameter("it cannot go with --inputs or --check-finite, which take arrays", param_hint="--text")
    from tracemark import debugging
    from tracemark.cli import text_jobs
    from tracemark.debugging.feeding import run_once, without_engines
    from tracemark.debugging.reading import read_artifact, refuse_overwriting
    from tracemark.runtime import Model
    from tracemark.runtime.onnxruntime.executor import EngineOptions
    from tracemark.runtime.onnxruntime.placement import with_full_names
    from tracemark.support.arrays import describe_array, summarize, write_arrays

    if output:
        refuse_overwriting(output, artifact, inputs, symbols)
    refuse_other_file(output, "a file of arrays")
    check, labels = None, []
    if check_finite:
        with asking_for_inputs(inputs):
            check = debugging.check_finite(
                artifact,
                inputs or (),
                entrypoint=entrypoint,
                symbols=symbols,
                source_roots=source_roots or (),
                threads=threads,
            )
        results = check.outputs
    else:
        options = EngineOptions(threads, None if provider is None else with_full_names([provider]), low_memory)
        opened = read_artifact(artifact, symbols)
        opened = without_engines(opened) if no_engines else opened
        if not texts:
            with asking_for_inputs(inputs):
                results = run_once(opened, inputs or (), entrypoint, options, onnx_fallback)
        else:
            with Model._with_fallback(opened, options, onnx_fallback) as model:
                if generating or text_jobs.is_for_generating(model, entrypoint):
                    if output or entrypoint:
                        message = "it is not for generating, which prints its text"
                        raise typer.BadParameter(message, param_hint="--output" if output else "--entrypoint")
                    text_jobs.generate(model, texts, chat, settings, as_json)
                    return
                results = text_jobs.encode(model, texts, entrypoint)
                labels = text_jobs.likeliest_labels(model, results)
    if output and (results or check is None):
        write_arrays(output, results)
    if as_json:
        summaries = [{"name": name, **summarize(array)} for name, array in results.items()]
        findings = {"check_finite": check and check.to_json(), "labels": labels}
        show_json({"outputs": summaries} | {key: value for key, value in findings.items() if value})
    else:
        for name, array in results.items():
            show(describe_array(name, array))
        for label in labels:
            show(label)
        if check:
            print(check)
    raise typer.Exit(1 if check and not check.passed else 0)
