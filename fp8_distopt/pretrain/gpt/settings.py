"""Parsing and formatting the command line's key=value settings for `TrainConfig`."""

import difflib
import shlex
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from typing import Any

from fp8_distopt.errors import ConfigError
from fp8_distopt.pretrain.gpt.config import TrainConfig
from fp8_distopt.pretrain.settings import BOOLEANS

_SETTINGS = {setting.name: setting for setting in fields(TrainConfig)}
_FLAGS = ("nproc", "data", "out")


def _read_int(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        number = float(text)  # steps=1e5
        if not number.is_integer():
            raise
        return int(number)


_READERS: dict[Any, tuple[Callable[[str], Any], str]] = {
    int: (_read_int, "a whole number"),
    float: (float, "a number"),
    float | None: (lambda text: None if text == "auto" else float(text), "a number or auto"),
    bool: (lambda text: BOOLEANS[text.lower()], "true or false"),
    str: (str, "text"),
}


def parse_settings(words: Iterable[str], defaults: TrainConfig | None = None) -> TrainConfig:
    """Parse key=value arguments. A later value replaces an earlier one, so scripts can append overrides."""
    values = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or key not in _SETTINGS:
            problem = f"unknown key {key!r}" if equals else f"{word!r} is neither a flag nor key=value"
            raise ConfigError(f"{problem}; {_suggest(key)}")
        read, expected = _READERS[_SETTINGS[key].type]
        try:
            values[key] = read(text)
        except (KeyError, ValueError):
            raise ConfigError(f"{key} must be {expected}, not {text!r}") from None
    return replace(defaults or TrainConfig(), **values)


def _suggest(key: str) -> str:
    key = key.lstrip("-").replace("-", "_").lower()
    initials = "".join(part[:1] for part in key.split("_"))  # learning_rate is lr
    names = [*_SETTINGS, *_FLAGS]
    matches = [initials] if initials in names else difflib.get_close_matches(key, names, n=1)
    if not matches:
        return "fp8-distopt train --help lists the keys"
    return f"did you mean --{matches[0]}?" if matches[0] in _FLAGS else f"did you mean {matches[0]}=...?"


def format_value(value: object) -> str:
    """Format a value as it would be typed in a shell."""
    if value is None:
        return "auto"
    return str(value).lower() if isinstance(value, bool) else shlex.quote(str(value))


def describe_settings() -> str:
    lines = []
    for name, setting in _SETTINGS.items():
        choices = setting.metadata["choices"]
        meaning = setting.metadata["doc"] + (f" ({'|'.join(choices)})" if choices else "")
        lines.append(f"  {name + '=' + format_value(setting.default):<25}{meaning}")
    return "\n".join(lines)
