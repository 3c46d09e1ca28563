"""A whole model, through torch.export, as a functional graph and then as a plan."""

from __future__ import annotations

import operator
import os
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sympy
import torch
from torch._functorch.compile_utils import fx_graph_cse
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from ray_msched.errors import Error
from ray_msched.pytorch.fragments import functional_graph
from ray_msched.pytorch.importer import dtype_of, example_of, is_number, name_of
from ray_msched.pytorch.layers import ATTENTION, UPDATES
from ray_msched.pytorch.partition import Partition, partition
from ray_msched.pytorch.plan import Address, Memory, Plan, Require
from ray_msched.pytorch.symbols import Formula, Unsupported, bounds_of, formula_of, holds_throughout
from ray_msched.pytorch.updates import wire_update
from ray_msched.pytorch.wiring import Place, Wiring, bytes_of

_LARGEST = 2**40  # beyond any bound that somebody chose
_REPEATS_HEADS = (("_unsafe_view", "view"), ("clone",), ("expand",), ("unsqueeze",))


@dataclass(frozen=True)
class Traced:
    module: GraphModule
    inputs: list[Node]
    outputs: list[Node]
    values: dict[Node, Any]
    """Of the weights and the state; and of the inputs, if there are examples."""
    state: list[Node]
    ranges: dict[Formula, tuple[int, int]]
    names: dict[Node, str]
    shapes: Any
    """torch's ShapeEnv, if it has one. The first `proven` of its guards hold throughout the ranges."""
    proven: int

    def partition(self, weights: str | None) -> Partition:
        fixed = [each for each in self.values if each not in (*self.state, *self.inputs)]
        found = partition(self.module.graph, fixed, ranges=self.ranges, weights=weights, state=self.state)
        for guard in self.shapes.guards[self.proven :] if self.shapes else ():
            if not holds_throughout(guard.expr, self.ranges):
                raise Error(f"This model could be traced only where {guard.expr}. Narrow its sizes to that.")
        return found


def as_arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return tuple(inputs) if isinstance(inputs, tuple | list) else () if inputs is None else (inputs,), {}


def require_eval(model: Any) -> None:
    kinds = torch.nn.modules.batchnorm._BatchNorm, torch.nn.modules.dropout._DropoutNd
    if isinstance(model, torch.nn.Module) and any(
        e.training and isinstance(e, kinds) for e in model.modules()
    ):
        raise Error("This model is in training mode, in which it computes something else. Call model.eval().")


def exported(model: Any, inputs: Any, dynamic_shapes: Any) -> ExportedProgram:
    """`model` is a module, a function, an exported program or the path of one."""
    if isinstance(model, ExportedProgram | str | os.PathLike):
        if dynamic_shapes is not None:
            raise Error(
                "An exported program has its sizes already. Give dynamic_shapes to torch.export.export."
            )
        return model if isinstance(model, ExportedProgram) else _loaded(Path(model).expanduser())
    if not callable(model):
        raise Error(f"Expected a torch.nn.Module, a function or a .pt2 file, not a {type(model).__name__}.")
    require_eval(model)
    if not isinstance(model, torch.nn.Module):
        model = type("Function", (torch.nn.Module,), {"forward": staticmethod(model)})()
    try:
        with torch.no_grad():
            return torch.export.export(model, *as_arguments(inputs), dynamic_shapes=dynamic_shapes)
    except Exception as error:
        raise Error(f"torch.export cannot trace this model: {error}") from error


def _loaded(path: Path) -> ExportedProgram:
    if not path.is_file():
        raise Error(f"There is no file {path}. Write it with torch.export.save.")
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.export.load(path)
    except Exception as error:
        raise Error(f"{path} is damaged or is no exported model. Write it with torch.export.save.") from error


def traced(program: ExportedProgram) -> Traced:
    """Without mutation, but for the copies that end it. Tensors that share their memory become one input."""
    stored = {**program.state_dict, **program.constants}
    examples = iter(pytree.tree_leaves(program.example_inputs))
    first_of: dict[Any, Node] = {}
    owners, values, given = {}, {}, []
    for spec, node in zip(
        program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True
    ):
        value: Any = (
            next(examples, None) if spec.kind is InputKind.USER_INPUT else stored.get(spec.target or "")
        )
        if isinstance(node.meta.get("val"), torch.Tensor):
            is_given = spec.kind is InputKind.USER_INPUT
            key = node if is_given else (value.data_ptr(), value.shape, value.stride(), value.dtype)
            owners[node] = first_of.setdefault(key, node)
            values[owners[node]] = value if value is None else value.detach()
            given += [node] * is_given
        elif node.users and not isinstance(node.meta.get("val"), int | float | str | None):
            raise Error(f"The model's input {node.name} varies, and is no tensor. Pass it as a tensor.")
    targets = {
        spec.target: node
        for spec, node in zip(
            program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True
        )
    }
    inputs = list(values)

    def run(*tensors: torch.Tensor) -> list[Any]:
        own = dict(zip(inputs, tensors, strict=True))
        nodes = program.graph.find_nodes(op="placeholder")
        results = program.graph_module(*(own[owners[n]] if n in owners else n.meta.get("val") for n in nodes))
        pairs = list(zip(program.graph_signature.output_specs, results, strict=True))
        for spec, result in pairs:  # a program that was made functional before it was saved
            if spec.kind is not OutputKind.USER_OUTPUT:
                if spec.target not in targets:
                    raise Error(f"The model changes its input {spec.target}. Keep that tensor in a buffer.")
                own[owners[targets[spec.target]]].copy_(result)
        return [
            result for spec, result in pairs if spec.kind is OutputKind.USER_OUTPUT and result is not None
        ]

    shapes = getattr(detect_fake_mode([each.meta["val"] for each in inputs]), "shape_env", None)
    proven = len(shapes.guards) if shapes else 0
    with torch.backends.mkldnn.flags(False, allow_tf32=None):  # so that recurrent layers decompose
        module = _tidied(functional_graph(run, *(each.meta["val"] for each in inputs)))
    new = dict(zip(inputs, module.graph.find_nodes(op="placeholder"), strict=True))
    state = [each.all_input_nodes[0] for each in module.graph.nodes if name_of(each) == "copy_"]
    if changed := [each.name for each in given if new[each] in state]:
        raise Error(f"The model changes its input {changed[0]}. Keep that tensor in a buffer of the model.")
    outputs = pytree.tree_leaves(module.graph.output_node().args)
    if not all(isinstance(each, Node) and not is_number(each) for each in outputs) or not outputs:
        raise Error("A compiled model must return tensors, and nothing else. Wrap it in a module that does.")
    names = {new[each]: each.name for each in given}
    values = {new[node]: value for node, value in values.items()}
    return Traced(
        module, list(names), outputs, values, state, _ranges(program, module), names, shapes, proven
    )


def _tidied(module: GraphModule) -> GraphModule:
    graph = module.graph
    for node in reversed(graph.nodes):
        if name_of(node) == "_assert_tensor_metadata":
            graph.erase_node(node)
        elif name_of(node) == ATTENTION:  # it reads grouped keys as they are, so a whole cache is not copied
            originals = [_unrepeated(each) for each in node.args[1:3]]
            if all(originals):
                node.args = (node.args[0], *originals, *node.args[3:])
    graph.eliminate_dead_code()
    return GraphModule(module, fx_graph_cse(graph))


def _unrepeated(node: Any) -> Node | None:
    shape = node.meta["val"].shape
    for names in _REPEATS_HEADS:
        while name_of(node) in ("slice", "alias") and bytes_of(node) == bytes_of(node.args[0]):
            node = node.args[0]
        if name_of(node) not in names or (names == ("unsqueeze",) and node.args[1] != 2):
            return None
        node = node.args[0]
    own = node.meta["val"].shape
    return (
        node if len(own) == 4 and all(formula_of(own[a]) == formula_of(shape[a]) for a in (0, 2, 3)) else None
    )


def _ranges(program: ExportedProgram, module: GraphModule) -> dict[Formula, tuple[int, int]]:
    ranges = {}
    for node in module.graph.nodes:
        values = node.meta.get("val")
        numbers = (
            values.shape if node.op == "placeholder" else [values] * (name_of(node) == "_local_scalar_dense")
        )
        for number in (each for each in numbers if isinstance(each, torch.SymInt)):
            for symbol in formula_of(number).free_symbols:
                known = program.range_constraints.get(symbol) or number.node.shape_env.var_to_range[symbol]
                low, high = int(max(known.lower, -_LARGEST)), int(min(known.upper, _LARGEST))
                if node.op == "placeholder" and high == _LARGEST:
                    raise Error("A size of this model has no upper bound. Give each torch.export.Dim a max.")
                ranges[symbol] = (max(low, 1) if node.op == "placeholder" else low, high)
    return ranges


def planned(model: Traced, found: Partition) -> tuple[Plan, dict[Memory, Node]]:
    """Also gives the node of each block of state. Raises Error, with every operator that is left."""
    wiring, left = Wiring(found.scope), dict(found.left)
    for role, nodes in (("input", model.inputs), ("state", model.state)):
        for node in nodes:
            memory = Memory(role, bounds_of(bytes_of(node), model.ranges)[1])  # type: ignore[arg-type]
            wiring.places[node] = Place(Address(memory), _row_major(node))
    wiring.plan.inputs = [wiring.places[each].address.memory for each in model.inputs]
    state = {wiring.places[each].address.memory: each for each in model.state}
    ends = {each.nodes[-1]: each for each in found.subgraphs}
    run_at = {node: each.nodes[-1] for each in found.subgraphs for node in each.nodes}
    for node in model.module.graph.nodes:
        try:
            if node in ends:
                wiring.add(ends[node])
            elif name_of(node) in UPDATES and node not in found.scope.constants:
                wire_update(wiring, node, run_at)
                left.pop(node, None)
            elif name_of(node) == "_local_scalar_dense" and node not in found.scope.constants:
                _read_number(wiring, node)
            elif name_of(node) == "_assert_scalar":
                _require(wiring, node)
            elif (
                node.op == "call_function"
                and not name_of(node)
                and isinstance(node.meta.get("val"), torch.Tensor | tuple | list)
                and node.target is not operator.getitem
            ):
                raise Unsupported("this operator is not imported")
        except Unsupported as reason:
            left[node] = str(reason)
        except LookupError:  # it reads what could not be imported
            if not any(name_of(each) != "copy_" for each in left):
                raise
    reasons = Counter(f"{node.target}: {why}" for node, why in left.items() if name_of(node) != "copy_")
    try:
        _finish(wiring, model)
    except Unsupported as reason:
        reasons[f"an output: {reason}"] += 1
    except LookupError:
        if not reasons:
            raise
    if reasons:
        listed = "".join(
            f"\n  {reason}{f' ({count} times)' * (count > 1)}" for reason, count in reasons.items()
        )
        raise Error(
            f"This model cannot be compiled whole:{listed}\nWrite those parts another way, or use the "
            "torch.compile backend, which leaves them to PyTorch."
        )
    return wiring.plan, state


def _row_major(node: Node) -> tuple[int, ...]:
    return tuple(range(example_of(node).ndim))


def _read_number(wiring: Wiring, node: Node) -> None:
    (source,), symbol = node.all_input_nodes, formula_of(node.meta["val"])
    if dtype_of(source) != "int64":
        raise Unsupported("only int64 tensors are read as numbers")
    bounds = wiring.scope.ranges[symbol] if symbol.is_Symbol else None
    if bounds and free_unbacked_symbols(symbol):
        wiring.read_symbol(symbol, wiring.address(source, _row_major(source)), *bounds)


def _require(wiring: Wiring, node: Any) -> None:
    test = formula_of(node.args[0].meta["val"]) if isinstance(node.args[0], Node) else sympy.true
    bounds = {
        sympy.Ge: (0, _LARGEST),
        sympy.Gt: (1, _LARGEST),
        sympy.Le: (-_LARGEST, 0),
        sympy.Lt: (-_LARGEST, -1),
        sympy.Eq: (0, 0),
    }
    if type(test) in bounds:
        wiring.plan.steps.append(Require(test.lhs - test.rhs, *bounds[type(test)]))


def _finish(wiring: Wiring, model: Traced) -> None:
    """Outputs come before the state's copies, since one may be the state as it was."""
    for node in model.outputs:
        address = wiring.address(node, _row_major(node))
        if (
            address.memory.role != "temporary"
            or address.offset
            or address.memory.bytes != wiring.temporary(node).memory.bytes
        ):
            address, source = wiring.temporary(node), address
            wiring.move(address, source, bytes_of(node))
        address.memory.role = "output"
        wiring.plan.outputs.append(address.memory)
    for node in model.module.graph.nodes:
        if name_of(node) == "copy_":
            state, value = node.args[:2]
            if (source := wiring.address(value, _row_major(state))) != wiring.places[state].address:
                wiring.move(wiring.places[state].address, source, bytes_of(state))
