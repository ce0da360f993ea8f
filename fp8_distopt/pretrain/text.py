"""Text to train on, as UTF-8 bytes with plain newlines, however the file was saved."""

import codecs
import stat
from pathlib import Path

from fp8_distopt.errors import ConfigError

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_ENCODING_OF_MARK = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
}


def read_builtin_text() -> bytes:
    """Python's reference manual, as `help()` shows it."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ConfigError("this Python was installed without pydoc_data; name a text with --data") from None

    # The topics quote each other at length. Repeats would put validation text into the training text.
    paragraphs = (paragraph for name in sorted(topics) for paragraph in topics[name].strip().split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs)).encode()


def read_text_file(path: Path) -> bytes:
    name = f"data file {str(path)!r}"
    try:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            raise ConfigError(f"{name} is a folder; name one text file")
        if not stat.S_ISREG(mode):
            raise ConfigError(f"{name} is a pipe or device, which every rank cannot read; save it to a file")
        raw = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {name}: {error.strerror}") from None

    # Marks also turn up in the middle of files that were joined with cat.
    text = _decode(raw, name).replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    if not text or text.isspace():
        raise ConfigError(f"{name} is empty")
    return text.encode()


def _decode(raw: bytes, name: str) -> str:
    encoding = next((found for mark, found in _ENCODING_OF_MARK.items() if raw.startswith(mark)), "UTF-8")
    if encoding == "UTF-8" and b"\0" in raw:
        line = raw.count(b"\n", 0, raw.index(b"\0")) + 1
        raise ConfigError(
            f"{name} has a zero byte at line {line}, like a file that is compressed, binary, "
            "or UTF-16 without a byte-order mark; save it as plain UTF-8 text"
        )
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ConfigError(
            f"{name} is not {encoding} at line {line} (byte 0x{raw[error.start]:02x}); "
            "save it as UTF-8, for example with iconv -f WINDOWS-1252 -t UTF-8"
        ) from None
