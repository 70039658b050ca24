"""The packages that the manual lists for an app, in a Python that can import no others."""

import json
import os
import subprocess
import sys
from importlib import import_module, metadata

import numpy as np
import pytest
import torch
from packaging.requirements import Requirement

from tests.installs.declarations import COMMANDS_BY_PACKAGE, DEPENDENCIES, ROOT, RUNTIME_PACKAGES
from tracemark import Converter, UsageError
from tracemark.support.dependencies import naming_missing_packages

APP = ROOT / "tests" / "installs" / "app.py"
COMMANDS = {
    "run": "run m.tmk --inputs x.npz -o y.npz",
    "inspect": "inspect release --by weight",
    "explain": "explain m.tmk layer",
    "profile": "profile m.tmk --inputs x.npz",
    "verify": "verify release",
    "run --check-finite": "run m.tmk --inputs x.npz --check-finite",
    "diff": "diff m.tmk m.tmk",
    "strip": "strip m.tmk -o stripped.tmk",
    "compare": "compare m.tmk release --inputs x.npz",
    "reduce": "reduce m.tmk --inputs huge.npz -o bug",
    "report": "report m.tmk --inputs x.npz",
}
COMPILER_COMMANDS = [
    "convert m.pt2 -o new.tmk",
    "convert m.pt2 -o new.tmk --precision int8",
    "convert hf:tiny -o new.tmk",
    "check m.pt2",
    "checkpoint m.pt2",
    "compare m.pt2 m.tmk --inputs x.npz",
]
STATEMENTS = [
    (
        [],
        {
            "from tracemark import Converter": "torch",
            "tracemark.export": "torch",
            **{f"import tracemark.{name}": "torch" for name in ("checkpoints", "huggingface", "precision")},
            "import tracemark.tensorrt": "onnx",
            **{f"from tracemark.debugging import {name}": "onnx" for name in ("compare", "diff", "strip")},
        },
    ),
    (
        ["onnx"],
        {
            "import tracemark.partitioning": "torch",
            "from tracemark.debugging import report": "jinja2",
            "from tracemark.debugging import compare; compare('m.pt2', 'm.tmk', 'x.npz')": "torch",
        },
    ),
]
RUN_COMMANDS = """
import contextlib, io, json, sys
from tracemark.cli import main

for command in sys.argv[1:]:
    sys.argv, errors = ["tracemark", *command.split()], io.StringIO()
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(errors):
            main()
    except SystemExit as stop:
        print(json.dumps([stop.code, errors.getvalue()]))
"""
RUN_STATEMENTS = """
import sys, tracemark

for statement in sys.argv[1:]:
    try:
        exec(statement)
    except tracemark.UsageError as error:
        print(isinstance(error, ImportError), error)
"""


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 3)

    def forward(self, x):
        return {"y": self.layer(x), "narrow": x.bfloat16()}


def needing(package):
    return (
        f"this needs the package {package}, which is not installed; add it, "
        "or install Tracemark without --no-deps to get the whole compiler"
    )


def with_requirements(names):
    found = set(names)
    for name in names:
        required = map(Requirement, metadata.requires(name) or ())
        found |= with_requirements([one.name for one in required if not one.marker or one.marker.evaluate()])
    return found


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs Python beside an asset and a bundle, without site-packages, but with links to what pip would install."""
    folder, model, x = (
        tmp_path_factory.mktemp("app"),
        Model().eval().requires_grad_(False),
        torch.arange(20.0).view(5, 4),
    )
    shapes = ({0: torch.export.Dim("batch")},)
    program = Converter().add_pytorch_module(model, (torch.ones(2, 4),), dynamic_shapes=shapes).convert()
    program.save_asset(folder / "m.tmk")
    program.save_bundle(folder / "release")
    np.savez(folder / "x.npz", x=x)
    np.savez(folder / "huge.npz", x=torch.full_like(x, torch.finfo().max))
    np.savez(folder / "expected.npz", **{name: value.float() for name, value in model(x).items()})

    def run(packages, *arguments, without=None):
        site = tmp_path_factory.mktemp("site")
        (site / "tracemark").symlink_to(ROOT / "tracemark")
        for package in map(metadata.distribution, with_requirements(packages) - {without}):
            for name in {file.parts[0] for file in package.files} - {"..", "__pycache__", *os.listdir(site)}:
                (site / name).symlink_to(package.locate_file(name))
        variables = os.environ | {"PYTHONPATH": str(site)}
        command = [sys.executable, "-S", *arguments]
        return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)

    return run


def outcomes(python, packages, commands):
    done = python(packages, "-c", RUN_COMMANDS, *commands)
    assert done.stderr == ""
    return dict(zip(commands, map(json.loads, done.stdout.splitlines()), strict=True))


@pytest.mark.parametrize("artifact", ["m.tmk", "release"])
def test_the_listed_packages_are_enough_for_an_app(python, artifact):
    done = python(RUNTIME_PACKAGES, APP, artifact, "x.npz", "expected.npz")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.endswith("test_runtime_alone.py\n")


@pytest.mark.parametrize("package", RUNTIME_PACKAGES)
def test_each_listed_package_is_needed(python, package):
    done = python(RUNTIME_PACKAGES, APP, "m.tmk", "x.npz", "expected.npz", without=package)
    assert done.returncode == 1
    assert f"No module named {package!r}" in done.stderr


@pytest.mark.parametrize("count", range(len(COMMANDS_BY_PACKAGE) + 1))
def test_each_further_package_adds_its_commands_and_the_rest_say_what_they_lack(python, count):
    added, lacking = list(COMMANDS_BY_PACKAGE)[:count], list(COMMANDS_BY_PACKAGE)[count:]
    working = {COMMANDS[name] for package in added for name in COMMANDS_BY_PACKAGE[package]}
    commands = [command.replace("-o bug", f"-o bug{count}") for command in COMMANDS.values()]  # It must be new.
    found = outcomes(python, RUNTIME_PACKAGES + added, commands)
    for command, outcome in zip(COMMANDS.values(), found.values(), strict=True):
        # Without typer, the command is not yet known.
        status = 2 if command == COMMANDS["diff"] and "typer" in added else 1
        refusals = [[status, f"error: {needing(package)}\n"] for package in lacking]
        assert outcome in ([[0, ""]] if command in working else refusals), command


@pytest.mark.parametrize("added", [["typer"], list(COMMANDS_BY_PACKAGE)])
def test_the_compilers_commands_say_what_they_lack(python, added):
    refusals = [[1, f"error: {needing(package)}\n"] for package in ("torch", "onnx")]
    for command, outcome in outcomes(python, RUNTIME_PACKAGES + added, COMPILER_COMMANDS).items():
        assert outcome in refusals, command


@pytest.mark.parametrize(("added", "statements"), STATEMENTS, ids=["runtime", "onnx"])
def test_the_compilers_names_say_what_they_lack(python, added, statements):
    done = python(RUNTIME_PACKAGES + added, "-c", RUN_STATEMENTS, *statements)
    assert done.stderr == ""
    assert done.stdout.splitlines() == [f"True {needing(package)}" for package in statements.values()]


@pytest.mark.parametrize("package", DEPENDENCIES)
def test_every_dependency_is_named_once_when_it_is_missing(package):
    with pytest.raises(UsageError) as raised, naming_missing_packages(), naming_missing_packages():
        raise ModuleNotFoundError(name={"protobuf": "google"}.get(package, package))
    assert str(raised.value) == needing(package)


@pytest.mark.parametrize("module", ["no_such_package", "torch.no_such_module"])
def test_other_failed_imports_are_left_alone(module):
    with pytest.raises(ModuleNotFoundError, match="No module named"), naming_missing_packages():
        import_module(module)
