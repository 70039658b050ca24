"""What pyproject.toml and the manual say must be installed."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
_PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
EXTRAS = _PYPROJECT["project"]["optional-dependencies"]
DEPENDENCIES = {re.match(r"\w+", one)[0]: one for one in _PYPROJECT["tool"]["tracemark"]["dependencies"]}

_PAGE = (ROOT / "docs/reference/packages.md").read_text(encoding="utf-8")
_RUNTIME_SECTION = _PAGE.partition("## The runtime alone")[2].partition("\n## ")[0]

RUNTIME_PACKAGES = re.search(r"^pip install (.+)\npip install --no-deps", _RUNTIME_SECTION, re.M)[1].split()
COMMANDS_BY_PACKAGE = {
    package: re.findall(r"`(.+?)`", commands)
    for package, commands in re.findall(r"^\| `(\w+)` \| (.+) \|$", _RUNTIME_SECTION, re.M)
}
"""What each further package adds, in order."""

OLDEST_RUN = dict(re.findall(r"^\| (\w+)[^|]* \| ([\d.]+) \|", _PAGE, re.M))
LOWER_BOUNDS = dict(
    re.match(r"(\w+)>=([\d.]+)", requirement).groups() for requirement in [*DEPENDENCIES.values(), *EXTRAS["hf"]]
)
