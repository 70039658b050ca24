import json

import pytest

from tests.helpers.bundles import save_release
from tracemark.bundles import verify


@pytest.fixture
def release(tmp_path):
    return save_release(tmp_path)


def test_it_prints_the_digest_and_checks_it(tracemark, release):
    found = verify(release)
    printed = f"verified release: 8 files, {found.total_bytes:,} bytes\ndigest {found.digest}\n"
    assert tracemark("verify", "release", "--digest", found.digest) == (0, printed)
    assert json.loads(tracemark("verify", "release", "--json")[1])["digest"] == found.digest
    status, printed = tracemark("verify", "release", "--digest", "0" * 64)
    assert status == 1 and "does not have the expected digest" in printed


def test_a_failure_is_json_too_and_names_stay_text(tracemark, release):
    (release / "\x1b[2J").write_text("x")
    status, printed = tracemark("verify", "release")
    assert status == 1 and "is unlisted" in printed and "\x1b" not in printed
    status, printed = tracemark("verify", "release", "--json")
    assert status == 1 and json.loads(printed)["verified"] is False


def test_inspect_takes_a_bundle(tracemark, release):
    status, printed = tracemark("inspect", "release")
    assert status == 0 and "tally" in printed and "bundles.py:" in printed
