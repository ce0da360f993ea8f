"""The hardware rates that a step time estimate needs, and the flags that set them."""

from __future__ import annotations

import argparse
from typing import NamedTuple

from fp8_distopt.errors import ConfigError
from fp8_distopt.plan.quantities import bandwidth, count, flops, seconds, size

# Roughly what the benchmarks sustain on one H100, and on one CPU core.
_GPU_RATES = {"flops": "800T", "memory_bandwidth": "2.4TB"}
_CPU_RATES = {"flops": "32G", "memory_bandwidth": "14GB"}
_TOKENS_PER_MICRO_BATCH = 4096
_MAX_HELD = "40GB"  # half of an H100, which leaves the rest to activations


class Hardware(NamedTuple):
    """The rates that one rank sustains. Bandwidths are in bytes per second, in each direction."""

    bandwidth: float  # between nodes
    memory_bandwidth: float
    flops: float
    tokens: int  # per rank and step
    node_bandwidth: float
    latency: float  # seconds per peer and collective
    max_held: float  # the bytes that the optimizer may hold
    assumed: str = ""  # the flags that were left at their defaults


def add_hardware_arguments(parser: argparse.ArgumentParser) -> None:
    node_help = "ranks per node (default: 1, or the config's devices)"
    parser.add_argument("--node-size", type=count, metavar="N", help=node_help)
    parser.add_argument("--flat", action="store_true", help="collectives in one level, as with node_size=1")
    add = parser.add_argument_group(
        "step time and recommendation, from the rates that one rank sustains"
    ).add_argument
    add("--bandwidth", type=bandwidth, metavar="RATE", help="network bandwidth each way, such as 400Gbps")
    add("--memory-bandwidth", type=bandwidth, metavar="RATE", help="device memory bandwidth, such as 2.4TB")
    add("--flops", type=flops, metavar="RATE", help="FLOP/s in forward and backward, such as 800T")
    add("--tokens", type=count, metavar="N", help="tokens per rank and step")
    add("--node-bandwidth", type=bandwidth, metavar="RATE", help="intra-node bandwidth, such as 300GB")
    add("--latency", type=seconds, metavar="TIME", help="latency per peer and collective (default: 0)")
    add(
        "--max-held",
        type=size,
        metavar="SIZE",
        help="the most that recommended settings may hold (default: 40GB)",
    )


def wants_step_time(args: argparse.Namespace) -> bool:
    return any(getattr(args, name, None) is not None for name in Hardware._fields)


def read_hardware(args: argparse.Namespace, is_cpu: bool, micro_batches: int) -> Hardware | None:
    """Return the hardware that the flags describe, or None if no step time was requested."""
    if not wants_step_time(args):
        return None
    if args.bandwidth is None:
        raise ConfigError("the step time needs --bandwidth too")
    if (args.node_size is None) != (args.node_bandwidth is None):
        raise ConfigError(
            "the step time needs --node-size and --node-bandwidth together; pass both or neither"
        )
    defaults = {
        **(_CPU_RATES if is_cpu else _GPU_RATES),
        "tokens": str(_TOKENS_PER_MICRO_BATCH * micro_batches),
        "max_held": _MAX_HELD,
    }
    left_out = {name: text for name, text in defaults.items() if getattr(args, name) is None}
    return Hardware(
        args.bandwidth,
        args.memory_bandwidth or bandwidth(defaults["memory_bandwidth"]),
        args.flops or flops(defaults["flops"]),
        args.tokens or count(defaults["tokens"]),
        args.node_bandwidth or args.bandwidth,
        args.latency or 0,
        args.max_held or size(_MAX_HELD),
        " ".join(f"--{name.replace('_', '-')} {text}" for name, text in left_out.items()),
    )
