"""Checks the tensors that were read from a checkpoint of any format, and writes them into the shards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fp8_distopt.errors import ConfigError
from fp8_distopt.integrations.megatron.checkpoint import histories, masters, pieces
from fp8_distopt.integrations.megatron.checkpoint.sections import (
    START_AFRESH,
    Entry,
    Group,
    failing_together,
)
from fp8_distopt.optim.chain import ChainedOptimizer
from fp8_distopt.optim.state.parts import Parts

SAVED_HERE = "saved_by_fp8_distopt"


class LoadedTensors:
    """Reads these keys of each section, all of which are optional:

    "param_state"    By parameter name and state key, an entry as in `pieces.py`, or a whole tensor. The
                     master is None if the weight is its own master.
    "by_position"    True if nothing but its position says which parameter a tensor belongs to.
    "fingerprints"   Those of the weights before the load. They show whether the model was loaded too.
    `SAVED_HERE`     Its masters need no check against the weights.
    """

    def __init__(
        self, sections: Sequence[Mapping[Any, Any]], entries: Sequence[Entry], chunks: Sequence[Any]
    ) -> None:
        self._entries = {id(entry.param): entry for entry in entries}
        self._by_position = any(section.get("by_position") for section in sections)
        self._is_ours = any(SAVED_HERE in section for section in sections)
        self._tensors: dict[Any, Any] = {}
        self._before: dict[str, int] = {}
        self._histories = histories.LoadedHistories(chunks, sections)
        for section in sections:
            self._tensors |= section.get("param_state") or {}
            self._before |= section.get("fingerprints", {})
        self._with_remainders: set[str] = set()

    def load_into(self, chain: ChainedOptimizer, groups: Sequence[Group], step: int | None) -> None:
        """Collective. If a check fails on any rank, nothing changes on any."""
        with failing_together(chain):
            for entry in self._entries.values():
                self._require_complete(entry)
        chain.before_save()
        with_masters = [entry for entry in self._entries.values() if self._saved(entry, "param") is not None]
        self._with_remainders = masters.with_remainders(chain, with_masters, self._master)
        with failing_together(chain):
            for entry in with_masters:
                if self._master(entry).dtype == torch.int16:
                    masters.require_high_bits(entry)
            if self._by_position or (self._before and not self._is_ours):
                now = masters.fingerprints(with_masters)
                reloaded = [
                    entry for entry in with_masters if self._before.get(entry.name) != now[entry.name]
                ]
                masters.require_near_weights(reloaded, self._master, groups, self._by_position)
        chain.load(self._parts_of, step)
        self._histories.restore_pending()

    def _saved(self, entry: Entry, key: str) -> Any:
        return self._tensors.get(entry.name, {}).get(key, {})

    def _require_complete(self, entry: Entry) -> None:
        for key in entry.state_keys:
            if (saved := self._saved(entry, key)) is not None and not pieces.is_complete(saved, entry.shard):
                raise ConfigError(
                    f"The state has no {key!r} for '{entry.name}'. Load a checkpoint of the same model into "
                    f"this optimizer's sharded_state_dict(), or {START_AFRESH}."
                )

    def _master(self, entry: Entry) -> torch.Tensor:
        master = pieces.own_elements(self._saved(entry, "param"), entry.shard)
        return master.to(torch.int16) if entry.name in self._with_remainders else master

    def _parts_of(self, param: torch.Tensor) -> Parts:
        entry = self._entries[id(param)]
        parts = {key: pieces.own_elements(self._saved(entry, key), entry.shard) for key in entry.shard.slots}
        if self._saved(entry, "param") is not None:
            parts |= masters.master_parts(entry, self._master(entry))
        return parts | self._histories.parts_of(entry)
