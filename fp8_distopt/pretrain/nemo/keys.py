"""Typed reading of a config's keys, and the account of those that nothing read."""

import difflib
import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from fp8_distopt.errors import ConfigError
from fp8_distopt.pretrain.gpt.config import FLOAT32_MAX
from fp8_distopt.pretrain.gpt.settings import BOOLEANS
from fp8_distopt.pretrain.nemo import catalog
from fp8_distopt.pretrain.nemo.catalog import covers
from fp8_distopt.pretrain.nemo.document import Document, UnresolvedError, as_number

REQUIRED: Any = object()

_SECTIONS = ("model", "trainer", "exp_manager", "fp8_distopt")
_WITHOUT_SHAPES = ("trainer", "model.data", "model.optim")


@dataclass(frozen=True)
class Refusal:
    message: str
    changes_shapes: bool


class Keys:
    """A key that is absent or null takes the default."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self.read: set[str] = set()
        self.settings: dict[str, Any] = {}  # what each key came to, however it was spelled
        self._ignored = list(catalog.IGNORED)
        self.refusals: list[Refusal] = []
        self.notes: list[str] = []

    def value(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        value = self._document.get(key)
        if value is None and default is REQUIRED:
            raise ConfigError(f"the config has no {key}; give {key}=...")
        return default if value is None else value

    def number(self, key: str, default: Any = REQUIRED, least: float = 0, below: float = FLOAT32_MAX) -> Any:
        value = self.value(key, default)
        return self.keep(key, None if value is None else checked_number(key, value, least, below))

    def integer(self, key: str, default: Any = REQUIRED, least: int = 1, below: int = 2**40) -> Any:
        number = self.number(key, default, least, below)
        if number is not None and number != int(number):
            raise ConfigError(f"{key} must be a whole number, not {number!r}")
        return self.keep(key, None if number is None else int(number))

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.value(key, default)
        if (flag := BOOLEANS.get(str(value).strip().lower())) is None:
            raise ConfigError(f"{key} must be true or false, not {value!r}")
        return self.keep(key, flag)

    def text(self, key: str, default: Any = None) -> Any:
        value = self.value(key, default)
        if isinstance(value, list | dict | bool | bytes):
            raise ConfigError(f"{key} must be text, not {value!r}")
        return self.keep(key, None if value is None else str(value).strip())

    def choice(self, key: str, options: Collection[str], default: Any = REQUIRED, shapes: bool = True) -> Any:
        """In any case of letters. Any other value is refused, and reads as the first option."""
        text = self.text(key, default)
        if text is None:
            return None
        for option in options:
            if option.lower() == text.lower():
                return self.keep(key, option)
        self.refuse(f"{key}={text} is not supported; choose from {', '.join(options)}", shapes)
        return next(iter(options))

    def keep(self, key: str, value: Any) -> Any:
        self.settings[key] = value
        return value

    def refuse(self, message: str, changes_shapes: bool = False) -> None:
        self.refusals.append(Refusal(message, changes_shapes))

    def ignore(self, *patterns: str) -> None:
        """For keys that other keys make idle, such as FP8's margin without FP8."""
        self._ignored += patterns

    def require(self, table: Mapping[str, catalog.Fixed]) -> None:
        for key, fixed in table.items():
            try:
                value = self.value(key)
            except UnresolvedError:
                if key.startswith("exp_manager."):  # it mirrors a model key that the file lacks
                    continue
                value = "${...}"
            if value is not None and not any(_same(value, allowed) for allowed in fixed.values):
                mend = f"{key}={_spelled(fixed.values[0] if fixed.values else None)}"
                message = f"{key}={_spelled(value)} is not supported: {fixed.reason}; set {mend}"
                self.refuse(message, fixed.changes_shapes)

    def settle(self) -> list[str]:
        """Refuses the unknown keys, and returns the ignored ones, each section under its own name."""
        ignored, leaves = [], dict(self._document.leaves())
        for key, value in leaves.items():
            if any(covers(pattern, key) for pattern in self.read):
                continue
            section = key.partition(".")[0]
            if pattern := next((pattern for pattern in self._ignored if covers(pattern, key)), None):
                ignored.append(self._shortened(key, pattern))
            elif value is None:
                continue
            elif any(name.startswith(f"{key}.") for name in self.read):
                raise ConfigError(f"{key} must be a section of keys, not {value!r}")
            elif section in _SECTIONS or self._is_astray(key):
                shapes = not any(covers(prefix, key) for prefix in _WITHOUT_SHAPES)
                self.refuse(f"{key} is not a supported key; {self._suggest(key)}", shapes)
            else:
                ignored.append(section)
        return list(dict.fromkeys(ignored))

    def _is_astray(self, key: str) -> bool:
        """Other top-level keys are the launcher's, unless they look like a typo or lost indentation."""
        section = key.partition(".")[0]
        if section in ("name", "run", "hydra"):
            return False
        return (
            any(covers(given, key) for given in self._document.overridden)
            or bool(difflib.get_close_matches(section.lower(), _SECTIONS, cutoff=0.75))
            or any(name.endswith(f".{key}") for name in self.read)
        )

    def _shortened(self, key: str, pattern: str) -> str:
        name = ".".join(key.split(".")[: pattern.count(".") + 1])
        in_part = any(read.startswith(f"{name}.") for read in self.read)
        return f"the rest of {name}" if in_part else name

    def _suggest(self, key: str) -> str:
        known = sorted(self.read | {name for name in self._ignored if "*" not in name})
        last = key.rpartition(".")[2].lower()
        matches = [name for name in known if name.endswith(f".{last}") and name != key]
        matches = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.85) or matches
        removal = f"remove it with '~{key}'"
        return f"did you mean {matches[0]}? If not, {removal}" if matches else removal


def checked_number(key: str, value: Any, least: float = 0, below: float = FLOAT32_MAX) -> Any:
    number = as_number(value)
    if number is None or (isinstance(number, float) and not math.isfinite(number)):
        raise ConfigError(f"{key} must be a number, not {value!r}")
    if number < least:
        raise ConfigError(f"{key} must be at least {least}, not {number}")
    if number >= below:
        raise ConfigError(f"{key} must be below {below}, not {number}")
    return number


def _same(value: Any, allowed: Any) -> bool:
    text = str(value).strip().lower()
    if isinstance(allowed, bool):
        return BOOLEANS.get(text) is allowed
    return as_number(value) == allowed if isinstance(allowed, int) else text == str(allowed)


def _spelled(value: Any) -> str:
    return (
        value if isinstance(value, str) and value else json.dumps(value, separators=(",", ":"), default=str)
    )
