"""The hardware rates that a step time estimate needs, and the flags that set them."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from fp8_distopt.errors import ConfigError

_PREFIXES = {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}
# A bare number and "Gb" are rejected, because bits and bytes are too easy to confuse.
_BYTES = {p + unit: size / per for p, size in _PREFIXES.items() for unit, per in (("B", 1), ("bit", 8))}
_FLOPS = {p + unit: size for p, size in _PREFIXES.items() for unit in ("", "FLOP", "FLOPS")}
_SECONDS = {"us": 1e-6, "ms": 1e-3}
_REQUIRED = ("bandwidth", "memory_bandwidth", "flops", "tokens")


class Hardware(NamedTuple):
    """The rates that one rank sustains. Bandwidths are in bytes per second, in each direction."""

    bandwidth: float  # between nodes
    memory_bandwidth: float
    flops: float
    tokens: int  # per rank and step
    node_bandwidth: float
    latency: float  # seconds per peer and collective


def add_hardware_arguments(parser: argparse.ArgumentParser, count: Callable[[str], int]) -> None:
    node_help = "ranks per node (default: 1, or the config's devices)"
    parser.add_argument("--node-size", type=count, metavar="N", help=node_help)
    parser.add_argument("--flat", action="store_true", help="collectives in one level, as with node_size=1")
    add = parser.add_argument_group("step time, from the rates that one rank sustains").add_argument
    bandwidth = _quantity(_BYTES, "400Gbit or 50GB/s")
    flops, seconds = _quantity(_FLOPS, "800T"), _quantity(_SECONDS, "5us")
    add("--bandwidth", type=bandwidth, metavar="RATE", help="network bandwidth each way, such as 400Gbit")
    add("--memory-bandwidth", type=bandwidth, metavar="RATE", help="device memory bandwidth, such as 2.4TB")
    add("--flops", type=flops, metavar="RATE", help="FLOP/s in forward and backward, such as 800T")
    add("--tokens", type=count, metavar="N", help="tokens per rank and step")
    add("--node-bandwidth", type=bandwidth, metavar="RATE", help="intra-node bandwidth, such as 300GB")
    add("--latency", type=seconds, metavar="TIME", help="latency per peer and collective (default: 0)")


def read_hardware(args: argparse.Namespace) -> Hardware | None:
    """Return the hardware that the flags describe, or None if no step time was requested."""
    if all(getattr(args, name) is None for name in Hardware._fields):
        return None
    if args.config:
        raise ConfigError(
            "the step time ignores tensor and pipeline parallelism, so --config is not supported; pass one "
            "rank's share of the model as --params, and the data-parallel size as --ranks"
        )
    if missing := [f"--{name.replace('_', '-')}" for name in _REQUIRED if getattr(args, name) is None]:
        raise ConfigError(f"the step time needs {', '.join(missing)} too")
    if (args.node_size is None) != (args.node_bandwidth is None):
        raise ConfigError(
            "the step time needs --node-size and --node-bandwidth together; pass both or neither"
        )
    node = args.node_bandwidth or args.bandwidth
    return Hardware(args.bandwidth, args.memory_bandwidth, args.flops, args.tokens, node, args.latency or 0)


def _quantity(units: Mapping[str, float], example: str) -> Callable[[str], float]:
    def read(text: str) -> float:
        match = re.fullmatch(r"(\d{1,12}(?:\.\d{0,12})?|\.\d{1,12}) ?([A-Za-z]+)(?:/s)?", text.strip())
        if not match or match[2] not in units or not float(match[1]):
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a number above 0 with a known unit; write it like {example}"
            )
        return float(match[1]) * units[match[2]]

    return read
