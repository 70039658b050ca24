"""Installs the last commit into clean environments outside the checkout, and uses it there on a pretrained model."""

import argparse
import os
import re
import shlex
import subprocess
import sys
import tempfile
from contextlib import chdir, nullcontext
from pathlib import Path

from tests.installs.declarations import GPU_COMMAND, OLDEST_RUN, ROOT, RUNTIME_PACKAGES

MODEL = "hf:sentence-transformers/all-MiniLM-L6-v2"
DECODER = "clone/examples/tiny_decoder.py:build"
ASSET, BUNDLE = "model.tmk", "release"
WRITE_INPUTS = """
import numpy as np
ids = np.random.default_rng(0).integers(1000, 2000, (5, 23))
np.savez("inputs.npz", input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids))
"""
PRINT_PROVIDERS = "import tracemark.runtime, onnxruntime; print(onnxruntime.get_available_providers())"
VERSION_TESTS = [
    *(f"tests/converter/{name}" for name in ("capture", "importer", "checking")),
    *(f"tests/backends/targets/test_{name}_kernels.py" for name in ("old", "attention")),
    "tests/backends/test_bfloat16.py",
]
"""The tests of the code that leans on the private names of torch, or works around a release of ONNX Runtime."""


def call(*command, status=0, cwd=None):
    """Gives what the command printed."""
    print("$", shlex.join(map(str, command)), flush=True)
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    done = subprocess.run(command, cwd=cwd, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode != status:
        sys.exit(f"{done.stdout}\nThat exited with {done.returncode}, not {status}.")
    return done.stdout


class Environment:
    def __init__(self, name):
        self.folder = Path(name).resolve()
        self.python, self.pip, self.tracemark = (self.folder / "bin" / one for one in ("python", "pip", "tracemark"))
        call(sys.executable, "-m", "venv", self.folder)

    def install(self, *arguments):
        call(self.pip, "install", "--no-compile", "--constraint", "constraints.txt", *arguments)

    def versions(self):
        return dict(one.lower().split("==") for one in call(self.pip, "list", "--format", "freeze").split())

    def onnxruntime_files(self):
        """The time at which each file of ONNX Runtime was written."""
        files = self.folder.glob("lib/*/site-packages/onnxruntime/**/*")
        return {one: one.stat().st_mtime_ns for one in files if one.is_file() and one.suffix != ".pyc"}

    def check_commands(self, artifact):
        for arguments in (["inspect", artifact], ["explain", artifact, "encoder.layer.0"]):
            assert "modeling_bert.py" in call(self.tracemark, *arguments)
        call(self.tracemark, "verify", artifact)
        call(self.tracemark, "run", artifact, "--inputs", "inputs.npz", "-o", f"{artifact}.npz")

    def check_compiler(self, artifact, kind):
        call(self.python, "-c", WRITE_INPUTS)
        assert "checked against eager" in call(self.tracemark, "convert", MODEL, "-o", artifact, "--to", kind)
        self.check_commands(artifact)
        call(self.tracemark, "report", artifact, "-o", f"{artifact}.html")


def build_wheel():
    call("git", "clone", "--quiet", ROOT, "clone")
    tools = Environment("tools")
    tools.install("build")
    call(tools.python, "-m", "build", "--outdir", "dist", "clone")  # It builds the wheel from the sdist.
    return next(Path("dist").glob("*.whl"))


def check_compiler(compiler, wheel):
    compiler.install(f"{wheel}[hf]")
    compiler.check_compiler(ASSET, "asset")
    assert "checked against eager" in call(compiler.tracemark, "convert", DECODER, "-o", "decoder.tmk")
    call(compiler.pip, "uninstall", "--yes", "tracemark")
    compiler.install(f"git+{Path('clone').resolve().as_uri()}")
    compiler.check_compiler(BUNDLE, "bundle")
    print("ran", *(f"{name}=={version}" for name, version in compiler.versions().items() if name in OLDEST_RUN))


def run_tests(compiler):
    compiler.install("pytest", "pytest-asyncio", "pytest-xdist", "hypothesis")
    print(call(compiler.python, "-m", "pytest", "-q", "--tb=short", *VERSION_TESTS, cwd="clone").splitlines()[-1])


def check_beside_gpu_package(compiler):
    """Runs the manual's command where onnxruntime-gpu is, then a plain install, and then the repair that it advises."""
    version = compiler.versions()["onnxruntime"]
    call(compiler.pip, "uninstall", "--yes", "tracemark", "onnxruntime")
    compiler.install(f"onnxruntime-gpu=={version}")
    files, (setting, _, *arguments) = compiler.onnxruntime_files(), GPU_COMMAND
    call("env", setting, compiler.pip, *arguments, cwd="clone")
    assert compiler.onnxruntime_files() == files and "onnxruntime" not in compiler.versions()
    call(compiler.pip, "check")
    providers = call(compiler.python, "-c", PRINT_PROVIDERS)
    assert "CUDAExecutionProvider" in providers and "Warning" not in providers
    assert "checked against eager" in call(compiler.tracemark, "convert", DECODER, "-o", "decoder.tmk")

    compiler.install("./clone")
    assert "CUDAExecutionProvider" not in call(compiler.python, "-c", PRINT_PROVIDERS)
    printed = call(compiler.tracemark, "run", ASSET, "--inputs", "inputs.npz")
    (repair,) = re.findall(r"^warning: onnxruntime and onnxruntime-gpu .* run: (.+)", printed, re.M)
    call("sh", "-c", repair)
    assert call(compiler.python, "-c", PRINT_PROVIDERS) == providers
    compiler.check_commands(ASSET)


def check_runtime(wheel):
    app = Environment("app")
    app.install(*RUNTIME_PACKAGES)
    app.install("--no-deps", wheel)
    for artifact in (ASSET, BUNDLE):
        call(app.python, "clone/tests/installs/app.py", artifact, "inputs.npz", f"{artifact}.npz")
    assert call(app.tracemark, "verify", ASSET, status=1).startswith("error: this needs the package typer")
    app.install("typer")
    for artifact in (ASSET, BUNDLE):
        app.check_commands(artifact)
    assert call(app.tracemark, "convert", MODEL, "-o", ASSET, status=1).startswith(
        "error: this needs the package torch"
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.installs", description=__doc__)
    parser.add_argument("--oldest", action="store_true", help="hold each package at the oldest version in the manual")
    parser.add_argument("--tests", action="store_true", help="also run the tests that depend on versions")
    parser.add_argument("--keep", action="store_true", help="leave the environments behind, to run more in them")
    options = parser.parse_args()
    pins = OLDEST_RUN if options.oldest else {}
    scratch = nullcontext(tempfile.mkdtemp()) if options.keep else tempfile.TemporaryDirectory()
    with scratch as folder, chdir(folder):
        print("$ cd", folder)
        Path("constraints.txt").write_text("".join(f"{name}=={version}\n" for name, version in pins.items()))
        wheel, compiler = build_wheel(), Environment("compiler")
        check_compiler(compiler, wheel)
        check_runtime(wheel)
        check_beside_gpu_package(compiler)
        if options.tests:
            run_tests(compiler)
    print(f"Every install works with Python {sys.version.split()[0]}.")


if __name__ == "__main__":
    main()
