"""Plain-text training data: reading a file, and sampling batches from it."""

import json
import stat
import zlib
from pathlib import Path

import numpy as np
import torch

from fp8_distopt.errors import ConfigError

VOCAB_SIZE = 256
HELD_OUT_ONE_IN = 10


class Corpus:
    """A text, as bytes or tokens, whose last tenth is held out for validation.

    A batch has the shape [sequences, seq_len + 1]. It depends only on the seed and the step, so neither the
    rank count nor a resume changes it. `name`, `unit` and `key` appear in messages.
    """

    def __init__(
        self, text: bytes | torch.Tensor, seq_len: int, name: str, unit: str = "bytes", key: str = "seq_len"
    ) -> None:
        window = seq_len + 1
        if len(text) < HELD_OUT_ONE_IN * window:
            raise ConfigError(
                f"{name!r} has {len(text)} {unit}, but {key}={seq_len} needs {HELD_OUT_ONE_IN * window} "
                "with a tenth held out; use a longer text or shorter sequences"
            )
        self.name = name
        self.tokens = (
            torch.frombuffer(bytearray(text), dtype=torch.uint8) if isinstance(text, bytes) else text
        )
        self.checksum = zlib.crc32(self.tokens.numpy().data)
        self.held_out = len(text) // HELD_OUT_ONE_IN
        split = len(text) - self.held_out
        self._training_windows = self.tokens[:split].unfold(0, window, 1)
        self._validation_windows = self.tokens[split:].unfold(0, window, 1)

    @classmethod
    def load(cls, path: Path | None, seq_len: int) -> "Corpus":
        if path is None:
            return cls(read_builtin_text(), seq_len, "pydoc_data.topics")
        return cls(read_text_file(path), seq_len, str(path))

    def training_batch(self, seed: int, step: int, batch_size: int) -> torch.Tensor:
        starts = np.random.default_rng([step, seed]).integers(len(self._training_windows), size=batch_size)
        return self._training_windows[torch.from_numpy(starts)].long()

    def validation_batches(self, count: int, batch_size: int) -> torch.Tensor:
        """Return [count, sequences, seq_len + 1], spread evenly over the held-out text."""
        sequences = count * batch_size
        starts = torch.arange(sequences) * len(self._validation_windows) // sequences
        return self._validation_windows[starts].long().view(count, batch_size, -1)

    def unigram_entropy(self) -> float:
        """Return the loss, in nats per token, of a model that knows only each token's frequency."""
        frequencies = torch.bincount(self.tokens).double() / len(self.tokens)
        return torch.special.entr(frequencies).sum().item()


def read_builtin_text() -> bytes:
    """Return Python's reference manual, as `help()` shows it."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ConfigError("this Python was installed without pydoc_data; name a text with --data") from None

    # The topics quote each other at length. Repeats would put validation text into the training text.
    paragraphs = (paragraph for name in sorted(topics) for paragraph in topics[name].strip().split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs)).encode()


def read_text_file(path: Path) -> bytes:
    """Return a file's text as UTF-8 with LF line ends. UTF-16 and UTF-32 files need a byte-order mark."""
    name = f"data file {str(path)!r}"
    try:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            raise ConfigError(f"{name} is a folder; name one text file")
        if not stat.S_ISREG(mode):
            raise ConfigError(f"{name} is a pipe or device, which only one rank could read; use a file")
        raw = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {name}: {error.strerror}") from None

    # Files that were joined with cat also have byte-order marks in the middle.
    text = _decode(raw, name).replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    if not text or text.isspace():
        raise ConfigError(f"{name} is empty")
    return text.encode()


def _decode(raw: bytes, name: str) -> str:
    encoding = json.detect_encoding(raw)  # "utf-16" and "utf-32" mean that there is a byte-order mark
    if b"\0" in raw and encoding not in ("utf-16", "utf-32"):
        line = raw.count(b"\n", 0, raw.index(b"\0")) + 1
        raise ConfigError(
            f"{name} has a zero byte at line {line}, like a file that is compressed, binary, "
            "or UTF-16 without a byte-order mark; save it as plain UTF-8 text"
        )
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise ConfigError(
            f"{name} is not {encoding.upper().removesuffix('-SIG')} at line {line} "
            f"(byte 0x{error.object[error.start]:02x}); "
            "save it as UTF-8, for example with iconv -f WINDOWS-1252 -t UTF-8"
        ) from None
