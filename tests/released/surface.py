"""What programs can use: names, signatures, commands and flags, as plain data."""

import dataclasses
import dis
import enum
import inspect
import itertools
import json
import pkgutil
import re
import sys

import typer

from ray_msched.frontend.cli import main
from tests.released.internals import internal
from tests.released.readings import command_output

_PROTOCOLS = re.compile(r"__(call|enter|exit|iter|len|getitem|contains|r?(add|sub|mul|\w+div|mod|pow))__")
_OPERATORS = re.compile(r"__(r?(and|or|xor|[lr]shift)|[lg][te]|neg|pos|abs|invert)__")


def resolve(name):
    """`module:attribute`, or `:Class` for one that is handed to users but that they never import."""
    return internal(name[1:]) if name.startswith(":") else pkgutil.resolve_name(name)


def describe(value):
    if inspect.isclass(value):
        return _class(value)
    return {"parameters": parameters(value)} if inspect.isroutine(value) else {}


def _class(cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith(("ray_msched", "cost_models"))]
    is_protocol = vars(cls).get("_is_protocol", False)
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base), *_assigned(base))}
    members = {
        name: _member(cls, name)
        for name in sorted(names)
        if not name.startswith("_") or _PROTOCOLS.fullmatch(name) or _OPERATORS.fullmatch(name)
    }
    found = {"members": members}
    makers = [each for each in (cls.__init__, cls.__new__) if inspect.isfunction(each)]
    if makers and not is_protocol:
        found["parameters"] = parameters(makers[0])[1:]
    if is_protocol:  # a new member would leave users' own classes short of it
        found["asks for"] = list(members)
    if issubclass(cls, Exception):
        found["caught as"] = dict.fromkeys(base.__name__ for base in cls.__mro__[1:-1])
    return found


def _member(cls, name):
    value, static = getattr(cls, name, None), inspect.getattr_static(cls, name, None)
    if not (inspect.isfunction(value) or inspect.ismethod(value)):
        return {"is": "attribute"}
    if inspect.isfunction(static):
        listed = parameters(value)
        return {"is": "method", "parameters": listed if "".join(listed[:1]).startswith("*") else listed[1:]}
    return {"is": "class method", "parameters": parameters(value)}


def _assigned(cls):
    """The attributes that its methods set on `self`."""
    for function in filter(inspect.isfunction, vars(cls).values()):
        for load, store in itertools.pairwise(dis.get_instructions(function)):
            loaded = load.argval if isinstance(load.argval, tuple) else (load.argval,)
            if store.opname == "STORE_ATTR" and loaded[-1:] == ("self",):
                yield store.argval


def parameters(function):
    """As in a `def`: "x", "y=1", "/", "*", "*rest" and "**options". Private ones are left out."""
    listed = []
    for kind, group in itertools.groupby(inspect.signature(function).parameters.values(), lambda p: p.kind):
        if kind is inspect.Parameter.KEYWORD_ONLY and not any(each.startswith("*") for each in listed):
            listed.append("*")
        for each in group:
            default = "" if each.default is each.empty else f"={_spelling(each.default)}"
            stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(kind, "")
            if stars or not each.name.startswith("_"):
                listed.append(f"{stars}{each.name}{default}")
        if kind is inspect.Parameter.POSITIONAL_ONLY:
            listed.append("/")
    return listed


def _spelling(default):
    return default.__name__ if inspect.isroutine(default) or inspect.isclass(default) else repr(default)


def broken_calls(released, today):
    """Why a call that fitted the parameters `released` may fail, or mean something else, with `today`'s."""
    old, new = _slots(released), _slots(today)
    for name, (position, default) in old.items():
        if name not in new:
            yield f"{name} is gone"
        elif position not in (None, new[name][0]):
            yield f"{name} is no longer argument {position}"
        elif default not in (None, new[name][1]):
            yield f"the default of {name} was {default} and is {new[name][1]}"
    yield from (f"{name} is new and required" for name in new if name not in old and new[name][1] is None)
    if "/" in today and today.index("/") > (released.index("/") if "/" in released else 0):
        yield "a parameter can no longer be passed by name"


def _slots(listed):
    """Each parameter's position and default, or None where it has none."""
    slots, is_positional = {}, True
    for position, entry in enumerate(each for each in listed if each != "/"):
        name, has_default, default = entry.partition("=")
        if name.startswith("**"):
            slots["**"] = None, "{}"
        elif name.startswith("*"):
            is_positional = False
            slots |= {} if name == "*" else {"*": (position, "()")}
        else:
            slots[name] = position if is_positional else None, default if has_default else None
    return slots


def commands():
    """Each command's flags and arguments, by the words that call it."""
    return dict(_commands(typer.main.get_command(sys.modules[main.__module__].app), "ray-msched"))


def _commands(command, words):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    options = [each for each in command.params if each not in arguments]
    flags = {f"argument {position}": _flag(each) for position, each in enumerate(arguments)}
    flags |= {flag: _flag(each) for each in options for flag in each.opts}
    flags |= {
        flag: _flag(each) | {"turns off": each.opts[0]} for each in options for flag in each.secondary_opts
    }
    yield words, flags
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _commands(subcommand, f"{words} {name}")


def _flag(parameter):
    kind = parameter.type_descriptor.annotation
    return {
        "required": parameter.required,
        "default": str(parameter.default),
        "takes a value": not getattr(parameter, "is_flag", False),
        "repeats": parameter.multiple or parameter.nargs == -1,
        "choices": dict.fromkeys(map(str, kind if isinstance(kind, enum.EnumType) else ())),
    }


def json_keys(db):
    """The type of each value that `tune --json` prints, and the keys of `model evaluate --json`."""
    options = "--trials 1 --address in-process --cost-model analytic --threads 1 --reference numpy:matmul"
    printed = json.loads(command_output("tune", "matmul:m=4,n=4,k=4", *options.split(), "--db", db, "--json"))
    return {
        "tune": {key: type(value).__name__ for key, value in printed.items()},
        "model evaluate": dict.fromkeys(field.name for field in dataclasses.fields(internal("Score"))),
    }
