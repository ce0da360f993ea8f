"""Console output that survives a closed pipe and never prints terminal escapes."""

import os
import re
import sys
from typing import Any, TextIO

# An untrained model emits terminal escapes, and a file name may hold bytes that are not text.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", text)


class SafeStream:
    """Discards output once the stream breaks. In `train | tee log`, Ctrl-C ends tee before the last save."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            with open(os.devnull, "wb") as devnull:
                os.dup2(devnull.fileno(), self._stream.fileno())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def print_line(line: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    SafeStream(stream).write(printable(line).encode(encoding, "replace").decode(encoding) + "\n")


def print_error(message: str, after_progress_bar: bool = False) -> None:
    print_line("\n" * after_progress_bar + f"fp8-distopt: {message}", sys.stderr)
