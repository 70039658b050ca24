"""Installs the last commit into clean environments outside the checkout, and uses it there on a pretrained model."""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import venv
from contextlib import chdir, nullcontext
from pathlib import Path

from tests.installs.declarations import LOWER_BOUNDS, ROOT, RUNTIME_PACKAGES

MODEL = "hf:sentence-transformers/all-MiniLM-L6-v2"
ASSET, BUNDLE = "model.tmk", "release"
WRITE_INPUTS = """
import numpy as np
ids = np.random.default_rng(0).integers(1000, 2000, (5, 23))
np.savez("inputs.npz", input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids))
"""


def call(*command, status=0):
    """Gives what the command printed."""
    print("$", shlex.join(map(str, command)), flush=True)
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode != status:
        sys.exit(f"{done.stdout}\nThat exited with {done.returncode}, not {status}.")
    return done.stdout


class Environment:
    def __init__(self, name):
        venv.create(name, with_pip=True)
        self.python, self.pip, self.tracemark = (Path(name, "bin", one) for one in ("python", "pip", "tracemark"))

    def install(self, *arguments):
        call(self.pip, "install", "--no-compile", "--constraint", "constraints.txt", *arguments)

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


def check_compiler(wheel):
    compiler = Environment("compiler")
    compiler.install(f"{wheel}[hf]")
    compiler.check_compiler(ASSET, "asset")
    call(compiler.pip, "uninstall", "--yes", "tracemark")
    compiler.install(f"git+{Path('clone').resolve().as_uri()}")
    compiler.check_compiler(BUNDLE, "bundle")
    versions = call(compiler.pip, "list", "--format", "freeze").split()
    print("ran", *(one for one in versions if one.partition("==")[0].lower() in LOWER_BOUNDS))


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
    parser.add_argument("--oldest", action="store_true", help="hold each package at its lower bound")
    parser.add_argument("--keep", action="store_true", help="leave the environments behind, to run more in them")
    options = parser.parse_args()
    pins = LOWER_BOUNDS if options.oldest else {}
    scratch = nullcontext(tempfile.mkdtemp()) if options.keep else tempfile.TemporaryDirectory()
    with scratch as folder, chdir(folder):
        print("$ cd", folder)
        Path("constraints.txt").write_text("".join(f"{name}=={version}\n" for name, version in pins.items()))
        wheel = build_wheel()
        check_compiler(wheel)
        check_runtime(wheel)
    print("Every install works.")


if __name__ == "__main__":
    main()
