from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from tests.helpers.browser import chromium
from tests.helpers.report_page import convert_attending
from tracemark.debugging import Comparison, Profile, Report, Verdict, profile, read_debug_infos, report
from tracemark.debugging.comparing.comparison import OpCheck


@dataclass
class Reported:
    folder: Path
    profile: Profile
    comparison: Comparison
    report: Report


@pytest.fixture(scope="session")
def attending(tmp_path_factory):
    """An int8 asset with an ONNX file beside it, and its report, with a profile of "main" and a fault in "fan"."""
    folder = tmp_path_factory.mktemp("attending")
    convert_attending(folder, precision="int8-dynamic").save_asset(folder / "m.tmk")
    convert_attending(folder).save_onnx(folder / "m.onnx")
    measured = profile(folder / "m.tmk", [np.ones((8, 64), np.int64)], runs=1, threads=1, source_roots=[folder])
    op = read_debug_infos(folder / "m.tmk")[0].operations[1]
    compared = Comparison("fan", (OpCheck("fan", 1, op.name, op.origins[0], Verdict.MAKES_ERROR, 0.5, 0.5, 1e-4),), ())
    page = report(folder / "m.tmk", folder / "m.html", profile=measured, comparison=compared, source_roots=[folder])
    return Reported(folder, measured, compared, page)


@pytest.fixture(scope="module")
def context():
    with chromium() as browser:
        yield browser.new_context(viewport={"width": 1500, "height": 900}, offline=True)


@pytest.fixture
def tab(context):
    """An empty tab. Afterwards, its pages must have logged no error and asked for nothing."""
    tab, trouble = context.new_page(), []
    tab.on("pageerror", trouble.append)
    tab.on("console", lambda message: trouble.append(message.text))
    tab.on("request", lambda request: request.is_navigation_request() or trouble.append(request.url))
    yield tab
    tab.close()
    assert trouble == []


@pytest.fixture
def page(tab, attending):
    """The report of `attending`, showing times."""
    tab.goto(f"{Path(attending.report.path).as_uri()}#heat=time")
    return tab
