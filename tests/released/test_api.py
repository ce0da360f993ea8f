"""Programs written for the released API keep working. The API may grow, but what api.json lists is fixed."""

import dataclasses
import json
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest
import torch

import fp8_distopt as fd
from tests.models import build, train
from tests.released.surface import argument_breaks, arguments_of, parser_of, signature_breaks, signature_of

RELEASED = json.loads(Path(__file__).with_name("api.json").read_text())
NEED_A_FRAMEWORK = ("megatron", "accelerate", "transformers", "lightning")
MODULES = [
    pytest.param(module, marks=[pytest.mark.integration] if module.endswith(NEED_A_FRAMEWORK) else [])
    for module in dict.fromkeys(name.partition(":")[0] for name in RELEASED["names"])
]


def released_in(module, section):
    return {name: value for name, value in RELEASED[section].items() if name.startswith(f"{module}:")}


@pytest.mark.parametrize("module", MODULES)
def test_each_name_takes_its_released_arguments(module):
    breaks = []
    for name, released in released_in(module, "names").items():
        try:
            value = resolve_name(name)
        except (ImportError, AttributeError) as error:
            breaks.append(f"{name}: {error}")
            continue
        if released:
            breaks += [f"{name}: {found}" for found in signature_breaks(released, signature_of(value))]
    assert not breaks, "\n".join(breaks)


@pytest.mark.parametrize("module", MODULES)
def test_each_class_keeps_its_bases(module):
    pairs = [(name, base) for name, bases in released_in(module, "bases").items() for base in bases]
    assert [pair for pair in pairs if not issubclass(*map(resolve_name, pair))] == []


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_each_command_takes_its_released_arguments(command):
    assert argument_breaks(RELEASED["commands"][command], arguments_of(parser_of(command))) == []


def test_each_benchmark_keeps_its_name():
    parser = parser_of("bench")
    for benchmark in RELEASED["benchmarks"]:
        parser.parse_args([benchmark])
    with pytest.raises(fd.ConfigError):
        parser.parse_args(["no-such-benchmark"])


@pytest.mark.parametrize(
    "name", ["Precision", "CurrentScaling", "DelayedScaling", "BlockwiseScaling", "MXFP8Scaling"]
)
def test_settings_are_frozen_dataclasses(name):
    settings = getattr(fd, name)()
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(settings, dataclasses.fields(settings)[0].name, None)


def test_returned_objects_keep_their_members(tmp_path):
    model, optimizer = build()
    train(model, optimizer, 1)
    assert optimizer.full_state(model[0].weight).keys() >= {"master", "exp_avg", "exp_avg_sq", "step"}
    assert optimizer.memory_report().keys() >= {"held", "sent", "held_total", "sent_total", "parameters"}
    optimizer.max_grad_norm = 2.0
    assert optimizer.max_grad_norm == 2.0
    pending = fd.save_checkpoint(tmp_path / "saved", model, optimizer, background=True)
    pending.wait()
    assert pending.done() is True


def test_the_apex_class_keeps_its_options_as_attributes():
    options = {"adam_w_mode": False, "average_grad_sync": False, "overlap_grad_sync": False, "nccl_ub": True}
    options |= {"overlap_param_sync": True, "pipeline_size": 3, "capturable": True, "store_params": False}
    options |= {"contiguous_param_buffer": True, "contiguous_grad_buffer": True, "with_scaled_states": False}
    options |= {"dtype": torch.float32, "grad_sync_dtype": torch.bfloat16, "param_sync_dtype": torch.bfloat16}
    options |= {"store_param_remainders": True, "device": torch.device("cpu"), "process_group": None}
    options |= {"distributed_process_group": None, "redundant_process_group": None}
    derived = {"process_group_size": 1, "distributed_size": 1, "redundant_size": 1, "distributed_rank": 0}
    derived |= {"greedy_grad_copy": True}
    cls = resolve_name("fp8_distopt.integrations.apex:DistributedFusedAdam")
    optimizer = cls(torch.nn.Linear(4, 4).parameters(), kernels="torch", **options)
    assert {name: getattr(optimizer, name) for name in options | derived} == options | derived


def test_a_transport_with_only_the_released_members_trains():
    """A member added to the protocol would break every transport that users have written."""
    prefix, done = "fp8_distopt.comm.transport:Transport.", SimpleNamespace(wait=lambda: None)
    methods = {name.removeprefix(prefix): lambda *_: done for name in RELEASED["names"] if prefix in name}
    methods |= {"order_digest": lambda: 0, "staging_bytes": lambda: 0}
    (model, optimizer), (twin, usual) = build(transport=SimpleNamespace(rank=0, size=1, **methods)), build()
    train(model, optimizer, 2)
    train(twin, usual, 2)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("current", "is_compatible"),
    [
        ("(a, b=1, c=2, *, d=3, e=4, **options)", True),
        ("(a=0, b=1, c=2, new=0, *, d=3, newer=0, e=4, **renamed)", True),
        ("(a, b=1, *, d=3, e=4, **options)", False),
        ("(a, b=1, c=2, *, d=3, **options)", False),
        ("(a, b=1, c=2, *, d=3, e=4)", False),
        ("(z, b=1, c=2, *, d=3, e=4, **options)", False),
        ("(a, c=2, b=1, *, d=3, e=4, **options)", False),
        ("(a, b=1, c=2, *, e=4, d=3, **options)", False),
        ("(a, new=0, b=1, c=2, *, d=3, e=4, **options)", False),
        ("(a, b=1, *, c=2, d=3, e=4, **options)", False),
        ("(a, /, b=1, c=2, *, d=3, e=4, **options)", False),
        ("(a, b=1, c=2, *, d=None, e=4, **options)", False),
        ("(a, b, c=2, *, d=3, e=4, **options)", False),
        ("(a, b=1, c=2, *, new, d=3, e=4, **options)", False),
    ],
)
def test_only_additions_to_a_signature_are_compatible(current, is_compatible):
    assert (signature_breaks("(a, b=1, c=2, *, d=3, e=4, **options)", current) == []) == is_compatible


FLAG = {"nargs": None, "required": False, "default": "a", "choices": ["a", "b"]}


@pytest.mark.parametrize(
    ("current", "is_compatible"),
    [
        ({"--flag": FLAG | {"choices": ["a", "c", "b"]}, "--new": FLAG}, True),
        ({"--renamed": FLAG}, False),
        ({"--flag": FLAG, "--new": FLAG | {"required": True}}, False),
        ({"--flag": FLAG | {"required": True}}, False),
        ({"--flag": FLAG | {"default": "b"}}, False),
        ({"--flag": FLAG | {"choices": ["a"]}}, False),
        ({"--flag": FLAG | {"nargs": 0}}, False),
    ],
)
def test_only_additions_to_a_command_are_compatible(current, is_compatible):
    assert (argument_breaks({"--flag": FLAG}, current) == []) == is_compatible
