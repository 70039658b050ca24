"""A precision for every op: what a policy came to, to read, to save, and to apply again."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Self

from tracemark.errors import UsageError
from tracemark.formats.escaping import escaped
from tracemark.passes.precision.plan_format import PlanContents, decode_plan, encode_plan
from tracemark.support.files import PathLike, map_file, path_text, replacing

_MOST_MODULES_LISTED = 3


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """`Program.precision_plan` gives one, and `convert(precision=plan)` applies it without samples."""

    _contents: PlanContents

    def __post_init__(self) -> None:
        if not isinstance(self._contents, PlanContents):
            raise UsageError("a plan comes from Plan.load(path) or from program.precision_plan")

    def save(self, path: PathLike) -> None:
        with replacing(path) as file:
            file.write(encode_plan(self._contents).encode())

    @classmethod
    def load(cls, path: PathLike) -> Self:
        return cls(decode_plan(map_file(path), path_text(path)))

    def __str__(self) -> str:
        """How many ops took each precision, and by source line, those that did not get what was asked, and why."""
        counts = Counter(one.choice.precision for one in self._contents.decisions.values())
        lines = [", ".join(f"{count} op{'s' * (count > 1)} in {name}" for name, count in counts.most_common())]
        lines += [f"on the samples: {self._contents.accuracy}"] if self._contents.accuracy else []
        groups: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for key, one in self._contents.decisions.items():
            if one.choice.precision != one.asked:
                module, _, kind = key.partition("/")[2].rpartition("#")[0].rpartition("/")
                groups[one.location, one.choice.precision][f"{kind}: {one.choice.reason}"].append(module)
        for (location, precision), reasons in sorted(groups.items(), key=lambda item: _in_source_order(item[0][0])):
            lines.append(f"{location}  {precision}")
            lines += [f"    {reason}{_listed(modules)}" for reason, modules in reasons.items()]
        return "\n".join(map(escaped, lines))


def _in_source_order(location: str) -> tuple[str, int, str]:
    name, _, line = location.rpartition(":")
    return name, len(line), line


def _listed(modules: list[str]) -> str:
    names = [name for name in dict.fromkeys(modules) if name]
    shown = names if len(names) <= _MOST_MODULES_LISTED else [f"{names[0]} and {len(names) - 1} more"]
    return f" ({', '.join(shown)})" if shown else ""
