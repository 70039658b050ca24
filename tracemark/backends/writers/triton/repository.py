"""Lays out a model repository: a model for each part, an ensemble for each entry point with several, and a manifest.

Triton reads only the folders of a repository. The manifest beside them lets Tracemark open it as it does a bundle.
"""

import os
from dataclasses import replace

import onnx
from onnx import helper

from tracemark.backends.build import Build, Part
from tracemark.backends.renaming import tensor_names
from tracemark.backends.writers.bundle import INITIAL_STATE, write_graph, write_precision_plan
from tracemark.backends.writers.onnx import fits_one_file
from tracemark.backends.writers.triton.batching import batch_limits, is_whole
from tracemark.backends.writers.triton.configs import ensemble_config, model_config
from tracemark.backends.writers.triton.states import KeptState, with_kept_states
from tracemark.errors import ConversionError, UsageError
from tracemark.formats.bundle.folder_writer import new_folder
from tracemark.formats.bundle.manifest import ONNX, TRITON, TRITON_CONFIG, ListedPart, ListedState
from tracemark.ir.module import claim_unique_name
from tracemark.signatures.signature import SizeRange, TensorSpec
from tracemark.support.arrays import numpy_dtype
from tracemark.support.files import PathLike, path_text
from tracemark.support.listed_paths import portable_stems
from tracemark.support.staging import Approval

_LARGEST_BATCH = 2**16


def write_triton(
    build: Build, folder: PathLike, name: str | None, max_batch_size: int | None, approve: Approval | None = None
) -> None:
    """Write the repository. Its models are named after `name`, or without one after the folder."""
    check_options(name, max_batch_size)
    build = _with_an_input_for_each_step(build)
    models, ensembles = _model_names(build, name or os.path.basename(os.path.abspath(path_text(folder))))
    build, kept = with_kept_states(build)
    limits = batch_limits(build, max_batch_size) | {one.part: 0 for one in kept}
    files = {state: f"{stem}.bin" for state, stem in portable_stems(one.spec.name for one in build.states).items()}
    configs = _configs(build, models, ensembles, kept, limits, files)
    # Triton would take any other folder at the top for a model.
    homes = {one.state.spec.name: models[one.part] for one in kept}
    with new_folder(folder, approve) as writer:
        for model, config in configs.items():
            writer.write(f"{model}/config.pbtxt", TRITON_CONFIG, config.encode())
        for model in ensembles.values():
            # An ensemble needs a folder for its version, and an empty one would not survive git or a bucket.
            writer.write(f"{model}/1/.keep", TRITON_CONFIG, b"")
        parts = []
        for part, model in models.items():
            path = f"{model}/1/model.onnx"
            write_graph(writer, build, part, path, external_data=not fits_one_file(build.parts[part]))
            parts.append(ListedPart(part, {ONNX: path}, build.parts[part].signature))
        states = []
        for state in build.states:
            path = f"{homes.get(state.spec.name, next(iter(configs)))}/initial_state/{files[state.spec.name]}"
            states.append(ListedState(state.spec, writer.write(path, INITIAL_STATE, state.initial())))
        writer.finish(
            TRITON,
            ("torch", "onnx"),
            parts=tuple(parts),
            entry_points=build.routes,
            states=tuple(states),
            precision_plan=write_precision_plan(writer, build),
        )


def check_options(name: str | None, max_batch_size: int | None) -> None:
    if name is not None and not (isinstance(name, str) and portable_stems([name])[name] == name):
        raise UsageError(f"a model's name has up to 100 letters, digits, '_', '-' and inner '.', unlike {name!r}")
    if max_batch_size is not None and (type(max_batch_size) is not int or not 0 <= max_batch_size <= _LARGEST_BATCH):
        raise UsageError(f"max_batch_size must be an int from 0 to {_LARGEST_BATCH}, not {max_batch_size!r}")


def _model_names(build: Build, name: str) -> tuple[dict[str, str], dict[str, str]]:
    """Return Triton's name for each part, and for each entry point that is an ensemble."""
    routes = {route.signature.name: route for route in build.routes}
    default, taken = next(iter(routes)) if len(routes) == 1 else "main", set[str]()
    called = {one: claim_unique_name(name if one == default else f"{name}.{one}", taken) for one in routes}
    whole = {one: called[one] for one, route in routes.items() if is_whole(route, build)}
    parts = {one: whole.get(one) or claim_unique_name(f"{name}.part.{one}", taken) for one in build.parts}
    stems = portable_stems(dict.fromkeys([*called.values(), *parts.values()]))
    ensembles = {one: stems[model] for one, model in called.items() if one not in whole}
    return {one: stems[model] for one, model in parts.items()}, ensembles


def _configs(
    build: Build,
    models: dict[str, str],
    ensembles: dict[str, str],
    kept: list[KeptState],
    limits: dict[str, int],
    files: dict[str, str],
) -> dict[str, str]:
    """Return the configuration of each of Triton's models, by its name."""
    configs, passed_on = {}, {part: set[int]() for part in models}
    for route in build.routes:
        if route.signature.name in ensembles:
            states = {one.state.spec.name for one in kept}
            configs[ensembles[route.signature.name]] = ensemble_config(route, build, models, states)
        read = {name for step in route.steps for name in step.inputs}
        for step in route.steps:
            passed_on[step.part].update(at for at, name in enumerate(step.outputs) if name in read)
    for part, model in models.items():
        own = [one for one in kept if one.part == part]
        configs[model] = model_config(build.parts[part].signature, limits[part], own, files, passed_on[part])
    return configs


def _with_an_input_for_each_step(build: Build) -> Build:
    """Give each part that only makes constants an input to ignore, as an ensemble starts a step when one arrives."""
    states, changed, routes = {state.spec.name for state in build.states}, dict[str, Part](), []
    for route in build.routes:
        given = next((spec for spec in route.signature.inputs if spec.name not in states), None)
        steps = list(route.steps)
        for at, step in enumerate(steps):
            if given and not step.inputs:
                part = _ignoring(build.parts[step.part], given)
                if changed.setdefault(step.part, part).signature != part.signature:
                    raise ConversionError(
                        f"Triton cannot run the part {step.part!r}, which has no input, for entry points whose first "
                        "inputs differ in their dtypes or their numbers of axes"
                    )
                steps[at] = replace(step, inputs=(given.name,))
        routes.append(replace(route, steps=tuple(steps)))
    return replace(build, parts={**build.parts, **changed}, routes=tuple(routes))


def _ignoring(part: Part, given: TensorSpec) -> Part:
    name = claim_unique_name("ignored", set(tensor_names(part)))
    spec = TensorSpec(name, given.dtype, tuple(f"{name}_{axis}" for axis in range(len(given.shape))))
    proto, dtype = onnx.ModelProto(), helper.np_dtype_to_tensor_dtype(numpy_dtype(spec.dtype))
    proto.CopyFrom(part.proto)
    proto.graph.input.append(helper.make_tensor_value_info(name, dtype, spec.shape))
    sizes = (*part.signature.sizes, *(SizeRange(str(size), None, None, None) for size in spec.shape))
    return Part(replace(part.signature, inputs=(spec,), sizes=sizes), proto, part.weights)
