"""Describes the package's signatures and command line as plain data, and compares two descriptions."""

import argparse
import ast
import contextlib
import inspect
from typing import NamedTuple
from unittest import mock

from fp8_distopt.cli import main


class Parameter(NamedTuple):
    name: str
    kind: str
    position: int | None  # None for one that only a keyword reaches
    default: str | None


class _Literal(str):
    """Text that a signature prints without quotes."""

    __repr__ = str.__str__


def signature_of(function):
    """Return the signature as source text, without annotations. A default that is a function is `...`."""

    def bare(parameter):
        default = _Literal("...") if inspect.isfunction(parameter.default) else parameter.default
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature([bare(p) for p in inspect.signature(function).parameters.values()]))


def signature_breaks(released, current):
    """Return the ways in which a call that fits the signature `released` may not fit `current`."""
    old, new = ({p.name: p for p in _parameters(text)} for text in (released, current))
    breaks = [
        f"{name} is new and has no default" for name, p in new.items() if name not in old and not p.default
    ]
    for name, was in old.items():
        if name not in new:
            breaks.append(f"{name} is gone")
        elif new[name] != was._replace(default=was.default or new[name].default):
            breaks.append(f"{was} became {new[name]}")
    if not breaks and [name for name in new if name in old] != list(old):
        breaks.append("the keywords are in another order")
    return breaks


def _parameters(signature):
    arguments = ast.parse(f"def f{signature}: ...").body[0].args
    positional = [(a, "positional") for a in arguments.posonlyargs] + [(a, "either") for a in arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    for position, ((argument, kind), default) in enumerate(zip(positional, defaults, strict=True)):
        yield Parameter(argument.arg, kind, position, default and ast.unparse(default))
    if arguments.vararg:  # no caller can use its name, or that of the ** parameter
        yield Parameter("*", "variadic", len(positional), "()")
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        yield Parameter(argument.arg, "keyword", None, default and ast.unparse(default))
    if arguments.kwarg:
        yield Parameter("**", "variadic", None, "{}")


def parser_of(command):
    """Return the parser that answers `fp8-distopt COMMAND --help`."""
    spy = mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True)
    with spy as print_help, contextlib.suppress(SystemExit):
        main([command, "--help"])
    return print_help.call_args.args[0]


def arguments_of(parser):
    """Describe each flag under its name, and each positional argument under its position."""
    positionals = [action for action in parser._actions if not action.option_strings]
    return {
        name: {
            "nargs": action.nargs,
            "required": action.required and action.nargs != "*",  # which argparse calls required until 3.12
            "default": None if action.default is None else str(action.default),
            "choices": action.choices and list(action.choices),
        }
        for action in parser._actions
        for name in action.option_strings or [f"positional {positionals.index(action)}"]
    }


def argument_breaks(released, current):
    """Return the ways in which a command line that fits the arguments `released` may not fit `current`."""
    breaks = [
        f"{name} is new and required" for name in current.keys() - released if current[name]["required"]
    ]
    for name, was in released.items():
        if (now := current.get(name)) is None:
            breaks.append(f"{name} is gone")
            continue
        keeps_choices = not now["choices"] or (was["choices"] and set(was["choices"]) <= set(now["choices"]))
        same_values = (now["nargs"], now["default"]) == (was["nargs"], was["default"])
        if not keeps_choices or not same_values or now["required"] > was["required"]:
            breaks.append(f"{name} was {was}, and is {now}")
    return breaks
