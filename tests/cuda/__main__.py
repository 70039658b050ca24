"""Runs the tests of placement on the real CUDA provider, with no GPU. `make placement` does this.

    python -m tests.cuda FOLDER [pytest's arguments]

FOLDER is a `pip install --target` of onnxruntime-gpu and of CUDA's headers. NVIDIA's libraries are replaced there by
`idle_gpu.c`, which takes Linux, gcc and binutils.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def build_libraries(packages, folder):
    """Build a library under each name that the provider loads, with every function of NVIDIA's that it names."""
    (provider,) = packages.glob("onnxruntime/capi/libonnxruntime_providers_cuda.so")
    (header,) = packages.glob("nvidia/*/include/cuda_runtime_api.h")
    linked = subprocess.check_output(["readelf", "--wide", "--dynamic", "--dyn-syms", provider], text=True)
    functions = set(re.findall(r" UND ((?:__)?cu\w+)", linked))
    # cuDNN is loaded on demand, so its functions are named only in strings.
    functions |= {name.decode() for name in re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", provider.read_bytes())}
    folder.mkdir(exist_ok=True)
    rest = folder / "rest.c"
    rest.write_text("".join(f"__attribute__((weak)) long {name}() {{ return 0; }}\n" for name in sorted(functions)))
    includes = [f"-I{one}" for one in header.parents[2].glob("*/include")]
    for name in ("libcudnn.so", *re.findall(r"\[(libcu[\w.]+)\]", linked)):
        options = ["-shared", "-fPIC", *includes, f"-Wl,-soname,{name},--default-symver"]
        subprocess.run(["gcc", *options, HERE / "idle_gpu.c", rest, "-o", folder / name], check=True)


def main():
    packages = Path(sys.argv[1]).resolve()
    build_libraries(packages, packages / "idle_gpu")
    paths = {"LD_LIBRARY_PATH": str(packages / "idle_gpu"), "PYTHONPATH": str(packages)}
    command = [sys.executable, "-m", "pytest", "-q", "-m", "sweep", HERE / "test_placement.py", *sys.argv[2:]]
    return subprocess.run(command, env=os.environ | paths, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
