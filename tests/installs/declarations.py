"""What pyproject.toml and the manual say must be installed."""

import re
import shlex
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
_PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
EXTRAS = _PYPROJECT["project"]["optional-dependencies"]
DEPENDENCIES = {re.match(r"\w+", one)[0]: one for one in _PYPROJECT["tool"]["tracemark"]["dependencies"]}
LOWER_BOUNDS = dict(re.match(r"(\w+)>=([\w.]+)", one).groups() for one in [*DEPENDENCIES.values(), *EXTRAS["hf"]])

_GUIDE = (ROOT / "docs/guides/installing.md").read_text(encoding="utf-8")
GPU_COMMAND = shlex.split(re.search(r"^TRACEMARK_ONNXRUNTIME=.+", _GUIDE, re.M)[0])
RUNTIME_PACKAGES = re.search(r"^pip install (.+)\npip install --no-deps", _GUIDE, re.M)[1].split()

_PAGE = (ROOT / "docs/reference/packages.md").read_text(encoding="utf-8")
_RUNTIME_SECTION = _PAGE.partition("## The runtime alone")[2].partition("\n## ")[0]
COMMANDS_BY_PACKAGE = {
    package: re.findall(r"`(.+?)`", commands)
    for package, commands in re.findall(r"^\| `(\w+)` \| (.+) \|$", _RUNTIME_SECTION, re.M)
}
"""What each further package adds, in order."""

_VERSIONS = re.findall(r"^\| ([a-z]\w+)[^|]* \| ([\d.]+) \| ([\d.]+) \|$", _PAGE, re.M)
OLDEST_RUN = {name: oldest for name, oldest, _ in _VERSIONS}
NEWEST_RUN = {name: newest for name, _, newest in _VERSIONS}
