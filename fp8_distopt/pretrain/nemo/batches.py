"""Samples by their place in a step's global batch, which the parallel sizes never change."""

import logging
import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset
from megatron.core.datasets.indexed_dataset import IndexedDataset
from torch.utils.data import default_collate

from fp8_distopt.errors import ConfigError
from fp8_distopt.pretrain.data import Corpus
from fp8_distopt.pretrain.nemo.config import NemoConfig
from fp8_distopt.pretrain.nemo.sources import Blend, Documents
from fp8_distopt.pretrain.nemo.supply import Supply

Batch = dict[str, torch.Tensor]  # tokens, labels, loss_mask, position_ids, and maybe attention_mask

_PARTS = ("training", "validation")


class Batches(Protocol):
    validation_count: int  # of global batches

    def training(self, step: int, rows: Sequence[int]) -> Batch: ...

    def validation(self, number: int, rows: Sequence[int]) -> Batch: ...


def open_batches(config: NemoConfig, supply: Supply, cache: Path) -> Batches:
    """Collective."""
    if supply.corpus:
        return _TextBatches(config, supply.corpus)
    assert isinstance(config.data, Documents)
    return _DocumentBatches(config, config.data, supply, config.data.cache or cache)


class _TextBatches:
    def __init__(self, config: NemoConfig, corpus: Corpus) -> None:
        self._config, self._corpus = config, corpus
        # More batches than cover the held-out text once would only repeat it.
        whole = math.ceil(corpus.held_out / (config.seq_len * config.batch_size))
        self.validation_count = _limited(whole, config.val_batches)
        self._validation = corpus.validation_batches(self.validation_count or 1, config.batch_size)

    def training(self, step: int, rows: Sequence[int]) -> Batch:
        return self._batch(
            self._corpus.training_batch(self._config.seed, step, self._config.batch_size)[rows]
        )

    def validation(self, number: int, rows: Sequence[int]) -> Batch:
        return self._batch(self._validation[number][rows])

    def _batch(self, windows: torch.Tensor) -> Batch:
        tokens = windows[:, :-1].contiguous()
        return {
            "tokens": tokens,
            "labels": windows[:, 1:].contiguous(),
            "loss_mask": torch.ones(tokens.shape),
            "position_ids": torch.arange(tokens.shape[1]).repeat(len(tokens), 1),
        }


class _DocumentBatches:
    def __init__(self, config: NemoConfig, documents: Documents, supply: Supply, cache: Path) -> None:
        self._size, self._vocab_size = config.batch_size, supply.vocab_size
        settings = _dataset_config(config, documents, supply, cache)
        sizes = [config.steps * self._size, _validation_samples(config, documents), 0]
        _require_documents(documents, settings, config.seq_len)
        # Mock documents are not cached, which their reader warns of.
        logging.getLogger(GPTDataset.__module__).disabled = documents.blend is None
        kind = GPTDataset if documents.blend else MockGPTDataset
        self._training, self._validation, _ = BlendedMegatronDatasetBuilder(
            kind, sizes, lambda: True, settings
        ).build()

        if len(self._training) < config.steps * self._size:
            raise ConfigError(
                f"a blend without weights is read once, which gives {len(self._training) // self._size} "
                "steps; lower trainer.max_steps, or put a weight before each path of model.data.data_prefix"
            )
        self.validation_count = 0
        if config.val_batches:
            whole = len(self._validation) / self._size
            whole = math.floor(whole) if documents.drop_last_validation else math.ceil(whole)
            if not whole:
                raise ConfigError(
                    f"the validation data has {len(self._validation)} sample(s), less than a global batch; "
                    "set model.data.validation_drop_last=false, or give it more"
                )
            self.validation_count = _limited(whole, config.val_batches)

    def training(self, step: int, rows: Sequence[int]) -> Batch:
        return self._batch(self._training, [(step - 1) * self._size + row for row in rows])

    def validation(self, number: int, rows: Sequence[int]) -> Batch:
        return self._batch(self._validation, [number * self._size + row for row in rows])

    def _batch(self, dataset: Any, indices: list[int]) -> Batch:
        batch = default_collate([dataset[index % len(dataset)] for index in indices])
        batch.pop("dataset_id", None)
        batch["loss_mask"][torch.tensor(indices) >= len(dataset)] = 0  # these only fill the last batch
        # A tensor-parallel embedding would read such a token as zeros.
        tokens = torch.cat([batch["tokens"], batch["labels"]])
        if (strays := tokens[(tokens < 0) | (tokens >= self._vocab_size)]).numel():
            raise ConfigError(
                f"the data has token {int(strays[0])}, but the model's vocabulary has {self._vocab_size}; "
                "name the tokenizer that made the data, or set model.override_vocab_size"
            )
        return batch


class _DatasetTokenizer:
    """All that Megatron's datasets ask of a tokenizer."""

    def __init__(self, supply: Supply, documents: Documents) -> None:
        self.vocab_size, self.eod = supply.tokens, -1 if supply.end_token is None else supply.end_token
        self.special_tokens_dict = {"eos_token": -2}  # or it would take an unknown `eod` for its padding
        # The cached indices are named by a hash that would otherwise miss these.
        self.unique_identifiers = {
            "files": supply.checksum,
            "extra_token": documents.extra_token,
            "drop_last": documents.drop_last_validation,
        }


def _dataset_config(config: NemoConfig, documents: Documents, supply: Supply, cache: Path) -> Any:
    def listed(blend: Blend | None) -> Any:
        return blend and (list(blend.prefixes), blend.weights and list(blend.weights))

    sources = {"blend": listed(documents.blend), "split": documents.split}
    if documents.validation:
        validation = documents.validation if config.val_batches else None
        sources = {"blend_per_split": [listed(documents.blend), listed(validation), None]}
    settings = GPTDatasetConfig(
        random_seed=config.seed,
        sequence_length=config.seq_len,
        path_to_cache=str(cache) if documents.blend else None,
        mmap_bin_files=documents.mmap,
        num_dataset_builder_threads=documents.builder_threads,
        tokenizer=_DatasetTokenizer(supply, documents),
        reset_position_ids=documents.reset_positions,
        reset_attention_mask=documents.reset_attention,
        eod_mask_loss=documents.mask_end_loss,
        create_attention_mask=documents.reset_attention,
        drop_last_partial_validation_sequence=documents.drop_last_validation,
        add_extra_token_to_sequence=documents.extra_token,
        **sources,
    )
    if settings.split_matrix:
        train, validation, _ = settings.split_matrix
        settings.split_matrix = [train, validation if config.val_batches else None, None]
    return settings


def _validation_samples(config: NemoConfig, documents: Documents) -> int | None:
    """As many as NeMo asks for, since the count decides the shuffle. None is one pass."""
    if isinstance(config.val_batches, int) or not config.val_batches:
        return int((config.steps // config.val_interval + 1) * config.val_batches * config.batch_size)
    if (blend := documents.validation or documents.blend) and blend.weights:
        raise ConfigError(
            f"trainer.limit_val_batches={config.val_batches} is a share of one pass, which a weighted blend "
            "does not have; give a number of batches"
        )
    return None


def _require_documents(documents: Documents, settings: Any, seq_len: int) -> None:
    """Megatron's builder loops for ever on a part that has no tokens."""
    if settings.blend_per_split:
        parts = [(blend, (0, 1)) for blend in settings.blend_per_split[:2]]
    else:
        parts = [(settings.blend, bounds) for bounds in settings.split_matrix[:2]]
    for name, (blend, bounds) in zip(_PARTS, parts, strict=True):
        for prefix in blend[0] if blend and bounds else ():
            counts = _document_lengths(prefix)
            start, stop = (round(bound * len(counts)) for bound in bounds)
            if (tokens := counts[start:stop].sum(dtype=np.int64)) <= seq_len:
                raise ConfigError(
                    f"{name} gets {stop - start} of the {len(counts)} documents of {prefix!r}, with "
                    f"{tokens} tokens, but a sample needs {seq_len + 1}; change model.data.splits_string "
                    f"(now {documents.split}) or add data"
                )


def _document_lengths(prefix: str) -> np.ndarray:
    try:
        dataset = IndexedDataset(prefix)
        counts, index = dataset.sequence_lengths.copy(), dataset.index  # its map closes with it
        needed = int(index.sequence_pointers[-1]) + int(counts[-1]) * index.dtype_size
    except (AssertionError, ValueError, KeyError, IndexError, struct.error) as error:
        raise ConfigError(
            f"{prefix!r} is not Megatron's indexed data ({error}); preprocess it again"
        ) from None
    if (size := Path(f"{prefix}.bin").stat().st_size) < needed:
        raise ConfigError(f"'{prefix}.bin' has {size} bytes, but its index needs {needed}; copy it again")
    return counts


def _limited(whole: int, limit: int | float) -> int:
    if isinstance(limit, int):
        return min(whole, limit)
    return max(int(whole * limit), 1) if limit else 0
