"""Workloads by name: `matmul:m=512,n=128,k=256`, `C2D`, or `file.py:function`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from typing import Any, NamedTuple

from ray_msched.errors import Error
from ray_msched.ir import ComputeDAG
from ray_msched.ir.sizes import size_from_text
from ray_msched.operators import convolution, normalization, pooling, products
from ray_msched.operators.user_file import FILE_SPEC, workload_from_file

OPERATORS: dict[str, Callable[..., ComputeDAG]] = {
    function.__name__: function
    for function in (
        products.matmul,
        products.batch_matmul,
        products.dense,
        products.transpose_batch_matmul,
        products.attention,
        convolution.conv1d,
        convolution.conv2d,
        convolution.conv3d,
        convolution.depthwise_conv2d,
        convolution.conv2d_transpose,
        convolution.conv2d_bn_relu,
        pooling.max_pool2d,
        pooling.avg_pool2d,
        normalization.norm,
        normalization.softmax,
        normalization.layer_norm,
        normalization.rms_norm,
    )
}

SUITE = {
    "C1D": "conv1d:n=1,w=256,ci=64,co=128,kernel=3,stride=2,padding=1",
    "C2D": "conv2d:n=1,h=224,w=224,ci=3,co=64,kernel=7,stride=2,padding=3",
    "C3D": "conv3d:n=1,d=16,h=224,w=224,ci=3,co=64,kernel=7,stride=2,padding=3",
    "DEP": "depthwise_conv2d:n=1,h=112,w=112,c=32,kernel=3,stride=1,padding=1",
    "DIL": "conv2d:n=1,h=224,w=224,ci=3,co=64,kernel=7,stride=2,padding=3,dilation=2",
    "GMM": "batch_matmul:batch=1,m=128,n=128,k=128",
    "GRP": "conv2d:n=1,h=56,w=56,ci=64,co=128,kernel=3,stride=2,padding=1,groups=4",
    "T2D": "conv2d_transpose:n=1,h=4,w=4,ci=512,co=256,kernel=4,stride=2,padding=1",
    "CBR": "conv2d_bn_relu:n=1,h=224,w=224,ci=3,co=64,kernel=7,stride=2,padding=3",
    "TBG": "transpose_batch_matmul:batch=1,seq=128,heads=12,dim=64",
    "NRM": "norm:batch=1,m=256,n=256",
    "SFM": "softmax:m=256,n=256",
}

_FROM_ONE = ("kernel", "stride", "dilation", "groups", "multiplier")
_SETTINGS = (*_FROM_ONE, "padding")
_BOOLS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Workload(NamedTuple):
    """An operator's name, its parameters with their defaults, and what it computes."""

    name: str
    parameters: dict[str, Any]
    description: str


def list_workloads() -> list[Workload]:
    """Every operator. `SUITE` gives short names to twelve of their shapes."""
    return [Workload(name, _defaults(name), function.__doc__ or "") for name, function in OPERATORS.items()]


def workload(spec: str) -> ComputeDAG:
    """The computation that a spec names: `NAME[:key=value,...]` or `file.py:function[:key=value,...]`."""
    if not isinstance(spec, str):
        raise Error(f"a workload is named by a string such as 'matmul:m=64,n=64,k=64', not by {spec!r}.")
    if match := FILE_SPEC.fullmatch(spec.strip()):
        arguments = parameter_texts(match["arguments"] or "")
        dag = workload_from_file(match["path"], match["function"], arguments)
    else:
        name, parameters = parse_spec(spec)
        dag = OPERATORS[name](**parameters)
        if text := parameter_texts(spec.partition(":")[2]).get("tolerance"):
            dag = dag.with_tolerance(_value("tolerance", text, 0.0))
    dag.name = spec.strip()
    return dag


def parse_spec(spec: str) -> tuple[str, dict[str, Any]]:
    """The operator that a spec names, and the value of each of its parameters."""
    given, _, arguments = (part.strip() for part in spec.partition(":"))
    name, _, preset = SUITE.get(given.upper(), given.lower()).partition(":")
    if name not in OPERATORS:
        raise Error(
            f"there is no workload {given!r}.{_suggestion(given, [*OPERATORS, *SUITE])} "
            f"The workloads are {', '.join([*OPERATORS, *SUITE])}, or your own as file.py:function."
        )
    parameters = _defaults(name)
    for key, text in (parameter_texts(preset) | parameter_texts(arguments)).items():
        if key == "tolerance":  # any workload's, and no operator's
            continue
        if key not in parameters:
            raise Error(
                f"{name} has no parameter {key!r}.{_suggestion(key, parameters)} "
                f"It takes {', '.join(parameters)}."
            )
        parameters[key] = _value(key, text, parameters[key])
    return name, parameters


def _defaults(name: str) -> dict[str, Any]:
    return {
        key: parameter.default for key, parameter in inspect.signature(OPERATORS[name]).parameters.items()
    }


def parameter_texts(arguments: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for pair in filter(str.strip, arguments.split(",")):
        key, _, text = (part.strip() for part in pair.partition("="))
        if not key or not text:
            raise Error(f"cannot read {pair!r} as a parameter. Write them as in matmul:m=512,n=128,k=256.")
        if key in pairs:
            raise Error(f"the parameter {key} is given twice. Give it once.")
        pairs[key] = text
    return pairs


def _value(key: str, text: str, default: Any) -> Any:
    """Read a parameter as the type of its default."""
    if isinstance(default, str):
        return text.lower()
    if isinstance(default, bool):
        if text.lower() not in _BOOLS:
            raise Error(f"{key} is true or false, not {text!r}.")
        return _BOOLS[text.lower()]
    if isinstance(default, int) and (varying := size_from_text(key, text)) is not None:
        if key in _SETTINGS:
            raise Error(f"{key} cannot vary, as extents can. Give one number, not {text!r}.")
        return varying
    least = int(key in _FROM_ONE)
    kind = "a whole number" if isinstance(default, int) else "a number"
    try:
        if (value := type(default)(text)) >= least:
            return value
    except ValueError:
        pass
    raise Error(f"{key} is {kind} from {least} up, not {text!r}.")


def _suggestion(word: str, known: Iterable[str]) -> str:
    spelling = {name.lower(): name for name in known}
    close = get_close_matches(word.lower(), spelling, n=1, cutoff=0.5)
    return f" Did you mean {spelling[close[0]]}?" if close else ""
