"""Names the dependencies in pyproject.toml, with the user's own package of ONNX Runtime in place of `onnxruntime`.

Packages such as `onnxruntime-gpu` hold the same files as `onnxruntime`, and a requirement cannot accept one or another.
"""

import os
import re
import tomllib
from pathlib import Path

from setuptools import setup

dependencies = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["tool"]["tracemark"]["dependencies"]
package = os.environ.get("TRACEMARK_ONNXRUNTIME") or "onnxruntime"
if not re.fullmatch(r"onnxruntime([-_]\w+)*", package):
    raise SystemExit(f"TRACEMARK_ONNXRUNTIME must name a package such as onnxruntime-gpu, not {package!r}")
setup(install_requires=[re.sub(r"^onnxruntime\b", package, one) for one in dependencies])
