"""One state dict for Muon and AdamW together, to and from one for each, as torch's two classes have."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from fp8_distopt.errors import ConfigError
from fp8_distopt.optim.state.parts import MASTER, OWN_KEY

StateDict = Mapping[str, Any]


def select(whole: StateDict, algorithm: str) -> dict[str, Any]:
    """Return the state dict of an optimizer that has only this algorithm's groups."""
    return _assemble([(whole, group) for group in whole["param_groups"] if group["algorithm"] == algorithm])


def merge(parts: Mapping[str, StateDict], algorithms: Sequence[str]) -> dict[str, Any]:
    """Return the state dict for groups with these algorithms. Each takes the next group of its part."""
    remaining = {}
    for algorithm in sorted({*algorithms, *parts}):
        part = parts.get(algorithm)
        if not isinstance(part, Mapping) or not {"state", "param_groups"} <= part.keys():
            raise ConfigError(
                f"There is no optimizer's state dict under {algorithm!r}. "
                "Pass {'muon': muon.state_dict(), 'adamw': adamw.state_dict()}."
            )
        if (saved := len(part["param_groups"])) != (own := algorithms.count(algorithm)):
            raise ConfigError(
                f"The {algorithm!r} state dict has {saved} group(s), and this optimizer has {own} with that "
                "algorithm. Build it with the same groups."
            )
        remaining[algorithm] = iter(part["param_groups"])
    return _assemble([(parts[algorithm], next(remaining[algorithm])) for algorithm in algorithms])


def _assemble(sourced_groups: Sequence[tuple[StateDict, Mapping[str, Any]]]) -> dict[str, Any]:
    """Number the groups' parameters anew, and take each one's state from its group's source."""
    numbers, records, fp8, groups, own = itertools.count(), {}, {}, [], {}
    for source, group in sourced_groups:
        renumbered = {key: next(numbers) for key in group["params"]}
        groups.append({**group, "params": list(renumbered.values())})
        own.update(source.get(OWN_KEY, {}))
        stale = () if OWN_KEY in source else (MASTER, OWN_KEY)  # torch's optimizers only carry these along
        for key, number in renumbered.items():
            if record := source["state"].get(key):
                records[number] = {name: value for name, value in record.items() if name not in stale}
            if scaling := source.get(OWN_KEY, {}).get("fp8", {}).get(key):
                fp8[number] = scaling
    return {"state": records, "param_groups": groups} | ({OWN_KEY: own | {"fp8": fp8}} if own else {})
