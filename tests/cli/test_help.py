import re
from collections import defaultdict

import pytest

from tests.helpers.commands import COMMANDS, options

# Where a flag's value differs between commands, each has the form that its Python argument takes.
OWN_FORMS = {
    ("convert", "--inputs"),  # many samples, for several entry points
    ("convert", "--precision"),  # also a saved plan
    ("diff", "--symbols"),  # one for each side
    ("report", "--profile"),  # of times, not of shapes
}


def test_no_summary_is_cut_short(tracemark):
    status, printed = tracemark("--help")
    summaries = dict(re.findall(r"^  ([a-z]+) +(.*)", printed, re.MULTILINE))
    assert (status, set(summaries)) == (0, set(COMMANDS))
    assert [summary for summary in summaries.values() if summary.endswith("...")] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_every_parameter_is_described(name):
    assert "--json" in options(COMMANDS[name])
    for one in COMMANDS[name].params:
        assert one.help.endswith("."), one.name
        assert one.metavar or one.is_flag, one.name
        assert one.multiple == ("Repeatable" in one.help), one.name


def test_a_flag_takes_the_same_value_in_every_command():
    forms = defaultdict(set)
    for name, command in COMMANDS.items():
        for flag, one in options(command).items():
            if (name, flag) not in OWN_FORMS:
                forms[flag].add((one.metavar, one.multiple))
    assert {flag: found for flag, found in forms.items() if len(found) > 1} == {}


def test_the_short_flag_is_always_the_output():
    aliases = [set(one.opts) for command in COMMANDS.values() for one in options(command).values() if len(one.opts) > 1]
    assert all({"-o", "--output"} <= flags for flags in aliases)
