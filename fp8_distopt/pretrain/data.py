"""Batches of bytes. A global batch depends on the seed and the step, never on the ranks or on history."""

import zlib
from pathlib import Path

import numpy as np
import torch

from fp8_distopt.errors import ConfigError
from fp8_distopt.pretrain.text import read_builtin_text, read_text_file

VOCAB_SIZE = 256
HELD_OUT_ONE_IN = 10


class Corpus:
    """A text whose last tenth is held out. A batch is [sequences, seq_len + 1]: inputs and last target."""

    def __init__(self, text: bytes | torch.Tensor, seq_len: int, name: str) -> None:
        """`text` may be tokens already."""
        window = seq_len + 1
        if len(text) < HELD_OUT_ONE_IN * window:
            raise ConfigError(
                f"{name!r} has {len(text)} bytes, but seq_len={seq_len} needs {HELD_OUT_ONE_IN * window} "
                "with a tenth held out; use a longer text or a smaller seq_len"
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
        """[count, sequences, seq_len + 1], spread evenly over the held-out text."""
        sequences = count * batch_size
        starts = torch.arange(sequences) * len(self._validation_windows) // sequences
        return self._validation_windows[starts].long().view(count, batch_size, -1)

    def unigram_entropy(self) -> float:
        """In nats per byte: the loss of a model that knows the bytes' frequencies and nothing else."""
        shares = torch.bincount(self.tokens).double() / len(self.tokens)
        return torch.special.entr(shares).sum().item()
