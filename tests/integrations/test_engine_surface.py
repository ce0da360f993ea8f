"""Adapters use the engine through its public methods. Import rules cannot see attribute chains."""

import ast
from pathlib import Path

import fp8_distopt
from fp8_distopt.optim.engine import Engine

PUBLIC = {name for name in dir(Engine) if not name.startswith("_")} | {"device"}
# What the engine's `state` and `step_state` hand out for reading. The rest of them is the engine's own.
READABLE = {
    "state": {"control", "steps", "last_norm", "rank_in_row"},
    "step_state": {"stage", "factor", "norm_result", "is_scaled", "inverse_loss_scale"},
}


def last_name(node):
    return getattr(node, "attr", None) or getattr(node, "id", None)


def violations(source):
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.Attribute):
            continue
        owner = last_name(node.value)
        if owner in ("engine", "_engine"):
            allowed = PUBLIC
        elif owner in READABLE and last_name(getattr(node.value, "value", None)) in ("engine", "_engine"):
            allowed = READABLE[owner]
        else:
            continue
        if node.attr not in allowed or isinstance(node.ctx, ast.Store):
            yield ast.unparse(node)


def test_scan_detects_violations():
    source = "engine._components.hooks; self._engine.state.buffer; engine.device = 1; engine.update()"
    assert sorted(violations(source)) == ["engine._components", "engine.device", "self._engine.state.buffer"]


def test_no_adapter_reaches_below_the_engines_methods():
    paths = list((Path(fp8_distopt.__file__).parent / "integrations").rglob("*.py"))
    assert sum("engine." in path.read_text() for path in paths) > 4
    assert [f"{path.name}: {found}" for path in paths for found in violations(path.read_text())] == []
