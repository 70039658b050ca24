import pytest

from tests import gpu_report
from tests.helpers.gpu import without_gpu

CASES = """
import pytest

pytestmark = pytest.mark.gpu

def test_right(): pass
def test_wrong(): raise ValueError("a wrong\\nnumber")
@pytest.mark.parametrize("case", [1, 2])
def test_lacking(case): pytest.skip("cupy is not installed")
"""


@pytest.mark.parametrize(
    ("chosen", "status", "lines"),
    [
        ("right or lacking", 0, ["Tests: 1 passed, 0 failed, 2 skipped", "Skipped 2: cupy is not installed"]),
        ("right or wrong", 1, ["Failed: test_cases.py::test_wrong: ValueError: a wrong number"]),
        ("lacking", 1, ["No test ran, so this shows nothing."]),
    ],
)
@pytest.mark.sweep
def test_the_report_gives_the_reasons_and_never_passes_on_skips(tmp_path, monkeypatch, capsys, chosen, status, lines):
    (tmp_path / "test_cases.py").write_text(CASES)
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpu\naddopts = --import-mode=importlib\n")
    monkeypatch.setattr(gpu_report, "open_context", lambda index: None)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.chdir(tmp_path)
    assert gpu_report.main(["-k", chosen]) == status
    assert capsys.readouterr().out.splitlines()[-len(lines) :] == lines


@without_gpu
def test_without_a_gpu_it_says_so_and_fails(capsys):
    assert gpu_report.main([]) == 1
    printed = capsys.readouterr().out
    assert "No test ran, because there is no GPU: " in printed and ", onnxruntime" in printed
