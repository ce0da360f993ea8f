"""Finds the linear layers in a model that `torch.export` has traced, such as a stage from `pipeline()`."""

import torch
from torch import fx, nn

from fp8_distopt.runtime.torch_private import parameter_dict


def restore_linear_layers(model: nn.Module) -> None:
    """Make each traced linear layer an `nn.Linear` again. In place, since its parents' graphs refer to it."""
    for module in filter(_is_traced_linear, list(model.modules())):
        params = parameter_dict(module)
        outputs, inputs = params["weight"].shape
        for name in ("graph", "graph_module"):
            vars(module).pop(name, None)
        module.__class__ = nn.Linear
        vars(module).update(in_features=inputs, out_features=outputs)
        params.setdefault("bias", None)


def _is_traced_linear(module: nn.Module) -> bool:
    graph, params = vars(module).get("graph"), parameter_dict(module)
    if not isinstance(graph, fx.Graph) or "weight" not in params or params["weight"].dim() != 2:
        return False
    nodes = [node for node in graph.nodes if node.op != "get_attr"]
    if len(nodes) != 3 or nodes[1].target is not torch.ops.aten.linear.default or nodes[1].kwargs:
        return False
    x, linear, output = nodes
    operands = [getattr(node, "target", None) for node in linear.args[1:] if node is not None]
    names = ["weight", "bias"] if params.get("bias") is not None else ["weight"]
    return x.op == "placeholder" and linear.args[0] is x and operands == names and output.args == (linear,)
