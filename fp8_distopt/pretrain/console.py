"""Lines for the user. A closed terminal or pipe never costs a run its checkpoint."""

import os
import re
import sys
from typing import Any, TextIO

# An untrained model emits terminal escapes, and a file name may hold bytes that are not text.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", text)


class Forgiving:
    """A stream that falls silent once it breaks. In `train | tee log`, Ctrl-C ends tee before the save."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def say(line: str) -> None:
    _write(line, sys.stdout)


def complain(message: str) -> None:
    _write(f"fp8-distopt: {message}", sys.stderr)


def end_progress_line() -> None:
    """Before a message that interrupts the progress bar."""
    _write("", sys.stderr)


def _write(line: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    Forgiving(stream).write(printable(line).encode(encoding, "replace").decode(encoding) + "\n")
