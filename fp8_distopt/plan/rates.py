"""The flags that describe the hardware, for the estimate of a step's time."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Mapping

from fp8_distopt.errors import ConfigError

_PREFIXES = {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}
# A bare number, or "Gb", leaves bits and bytes too easy to mix up.
_BYTES = {
    f"{p}{unit}": size * factor
    for p, size in _PREFIXES.items()
    for unit, factor in (("B", 1), ("bit", 1 / 8))
}
_FLOPS = {f"{p}{unit}": size for p, size in _PREFIXES.items() for unit in ("", "FLOP", "FLOPS")}
_SECONDS = {"us": 1e-6, "ms": 1e-3}
_NEEDED = ("bandwidth", "memory_bandwidth", "flops", "tokens")
_OPTIONAL = ("node_size", "node_bandwidth", "latency")


def add_arguments(parser: argparse.ArgumentParser, count: Callable[[str], int]) -> None:
    add = parser.add_argument_group("step time, from the rates that one rank sustains").add_argument
    bandwidth = _quantity(_BYTES, "400Gbit or 50GB/s")
    add("--bandwidth", type=bandwidth, metavar="RATE", help="of the network, each way, such as 400Gbit")
    add("--memory-bandwidth", type=bandwidth, metavar="RATE", help="such as 2.4TB")
    add(
        "--flops",
        type=_quantity(_FLOPS, "800T"),
        metavar="RATE",
        help="in forward and backward, such as 800T",
    )
    add("--tokens", type=count, metavar="N", help="that pass through a rank in a step")
    add("--node-size", type=count, metavar="N", help="ranks that --node-bandwidth joins (default: 1)")
    add("--node-bandwidth", type=bandwidth, metavar="RATE", help="within a node, each way, such as 300GB")
    add(
        "--latency",
        type=_quantity(_SECONDS, "5us"),
        metavar="TIME",
        help="per peer and collective (default: none)",
    )


def wants_time(args: argparse.Namespace) -> bool:
    if all(getattr(args, name) is None for name in (*_NEEDED, *_OPTIONAL)):
        return False
    if args.config:
        raise ConfigError(
            "the step time leaves out tensor and pipeline parallelism, so it takes no --config; pass one "
            "rank's part of the model as --params, and the data-parallel size as --ranks"
        )
    if missing := [f"--{name.replace('_', '-')}" for name in _NEEDED if getattr(args, name) is None]:
        raise ConfigError(f"the step time needs {', '.join(missing)} too")
    if (args.node_size is None) != (args.node_bandwidth is None):
        raise ConfigError("--node-size and --node-bandwidth go together; pass both or neither")
    return True


def _quantity(units: Mapping[str, float], example: str) -> Callable[[str], float]:
    def read(text: str) -> float:
        found = re.fullmatch(r"(\d{1,12}(?:\.\d{0,12})?|\.\d{1,12}) ?([A-Za-z]+)(?:/s)?", text.strip())
        if not found or found[2] not in units or not float(found[1]):
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a number above 0 with a known unit; write it like {example}"
            )
        return float(found[1]) * units[found[2]]

    return read
