import errno
import hashlib
import io
import threading

import pytest

from tracemark.support import threads
from tracemark.support.threads import background_writer


def test_writes_land_where_they_were_aimed(monkeypatch):
    monkeypatch.setattr(threads, "_STEP_BYTES", 2)
    with background_writer(file := io.BytesIO(), 8) as writer:
        writer.write(b"abc")
        writer.seek(writer.tell() + 2)
        digest = writer.write_hashed(memoryview(b"defgh"), lambda content: hashlib.sha256(content).digest())
        writer.seek(0)
        writer.write(b"A")
    assert (file.getvalue(), digest.result()) == (b"Abc\0\0defgh", hashlib.sha256(b"defgh").digest())


def test_the_caller_goes_on_until_too_much_is_waiting(monkeypatch):
    monkeypatch.setattr(threads, "_MOST_WAITING_BYTES", 4)
    ready = threading.Event()

    class Slow(io.BytesIO):
        def write(self, content):
            assert ready.wait(60)
            return super().write(content)

    with background_writer(file := Slow(), 7) as writer:
        writer.write(b"abcd")
        assert file.getvalue() == b""
        ready.set()
        writer.write(b"efg")
        assert file.getvalue().startswith(b"abcd")


def test_a_failed_write_is_raised():
    class Full(io.BytesIO):
        def write(self, content):
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space left"), background_writer(Full(), 1) as writer:
        writer.write(b"a")


def test_a_terminal_shows_the_progress_of_a_long_write(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with background_writer(io.BytesIO(), 1 << 24) as writer:
        writer.write(bytes(1 << 24))
    shown = capsys.readouterr().err
    assert "Writing weights" in shown
    assert "100%" in shown
