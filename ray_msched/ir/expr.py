"""Expression nodes: immutable, hashed by identity. The constructors neither promote nor check."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from ray_msched.errors import Error
from ray_msched.ir.domain import IterDomain, SizeDomain
from ray_msched.ir.dtypes import Scalar

if TYPE_CHECKING:
    from ray_msched.ir.tensor import Tensor


POSITIONS = ("argmax", "argmin")

# Operations that only rewrites make, with their numbers of operands:
# `dot16(a, b)` takes two int32 as pairs of int16, and gives the sum of the two products;
# `dot8(a, b)` does so with four int8, and `udot8` with four uint8 in `a`;
# `picks(label, axis)` is `label == axis`, and marks its reduction as a scatter;
# `needed(test, value)` is `value` where the test holds, and anything elsewhere.
DOT_PRODUCTS = {"dot16": ("int16", "int16"), "dot8": ("int8", "int8"), "udot8": ("uint8", "int8")}
INTERNAL = dict.fromkeys((*DOT_PRODUCTS, "picks", "needed"), 2)


def _operator(op: str, reflected: bool = False) -> Callable[..., Expr]:
    def build(*operands: Any) -> Expr:
        from ray_msched.ir.promotion import apply  # which builds this module's nodes

        return apply(op, *(reversed(operands) if reflected else operands))

    return build


class Expr:
    """A scalar that depends on axes. Python's operators build larger ones, `==` included."""

    __slots__ = ("args", "dtype")

    dtype: str
    args: tuple[Expr, ...]

    def with_args(self, args: Sequence[Expr]) -> Expr:
        """The same node over other children."""
        return self

    def astype(self, dtype: Any) -> Expr:
        from ray_msched.ir.promotion import cast

        return cast(self, dtype)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __neg__, __invert__, __abs__ = _operator("neg"), _operator("not"), _operator("abs")
    __hash__ = object.__hash__

    def __pos__(self) -> Expr:
        return self

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Expr:
        from ray_msched.ir.from_numpy import apply_ufunc

        return apply_ufunc(ufunc, method, operands, options)

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: Any) -> Expr:
        from ray_msched.ir.from_numpy import apply_function

        return apply_function(function, arguments, options)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise Error(
            f"{self} is not a number until the kernel runs, so it cannot index a NumPy array or be put in "
            "one. Declare the array as an input, as in T = ms.placeholder(table.shape, table.dtype), and "
            "index that."
        )

    def __iter__(self) -> NoReturn:
        raise Error(
            f"{self} is one element, so Python's sum, max, min and for cannot run over it. Reduce along an "
            "axis k = ms.reduce_axis(n), as in ms.sum(A[i, k], axis=k)."
        )

    def __bool__(self) -> NoReturn:
        raise Error(
            f"{self} has no truth value until the kernel runs. Use ms.where for `if`, `&` `|` `~` for "
            "`and` `or` `not`, (a < x) & (x < b) for a < x < b, and ms.maximum or ms.minimum for max or min."
        )

    def __index__(self) -> NoReturn:
        raise Error(
            f"{self} is not a number until the kernel runs. Use .astype() to convert it, ms.exp and its "
            "like in place of the math module, and a placeholder in place of a list that it indexes."
        )

    def __repr__(self) -> str:
        return _show(self, levels=6)


class Const(Expr):
    __slots__ = ("value",)

    def __init__(self, value: Scalar, dtype: str) -> None:
        self.value, self.dtype, self.args = value, dtype, ()


class Axis(Expr):
    """The position along an iteration domain."""

    __slots__ = ("domain",)

    def __init__(self, domain: IterDomain) -> None:
        self.domain, self.dtype, self.args = domain, "int64", ()

    @property
    def extent(self) -> Any:
        """A whole number, or a Size."""
        return self.domain.length

    @property
    def name(self) -> str:
        return self.domain.name


class SizeValue(Expr):
    """What a size is in this call."""

    __slots__ = ("domain",)

    def __init__(self, domain: SizeDomain) -> None:
        self.domain, self.dtype, self.args = domain, "int64", ()


class Read(Expr):
    """One element of a tensor; `args` are the indices."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor, args: Sequence[Expr]) -> None:
        self.tensor, self.dtype, self.args = tensor, tensor.dtype, tuple(args)

    def with_args(self, args: Sequence[Expr]) -> Read:
        return Read(self.tensor, args)


class Op(Expr):
    __slots__ = ("op",)

    def __init__(self, op: str, args: Sequence[Expr], dtype: str) -> None:
        self.op, self.dtype, self.args = op, dtype, tuple(args)

    def with_args(self, args: Sequence[Expr]) -> Op:
        return Op(self.op, args, self.dtype)


class Reduce(Expr):
    """The sum, max, min, argmax or argmin of `source` over `axes`."""

    __slots__ = ("axes", "op")

    def __init__(self, op: str, source: Expr, axes: Sequence[Axis]) -> None:
        self.op, self.args, self.axes = op, (source,), tuple(axes)
        self.dtype = "int64" if op in POSITIONS else source.dtype

    @property
    def source(self) -> Expr:
        return self.args[0]

    def with_args(self, args: Sequence[Expr]) -> Reduce:
        return Reduce(self.op, args[0], self.axes)


def is_op(expr: Expr, *names: str) -> bool:
    return isinstance(expr, Op) and expr.op in names


def post_order(expr: Expr) -> list[Expr]:
    """Each distinct node once, children first."""
    order = []
    seen = {expr}
    stack = [(expr, iter(expr.args))]
    while stack:
        node, children = stack[-1]
        for child in children:
            if child not in seen:
                seen.add(child)
                stack.append((child, iter(child.args)))
                break
        else:
            order.append(node)
            stack.pop()
    return order


def rebuilt(node: Expr, args: Sequence[Expr]) -> Expr:
    """`node.with_args(args)`, or the node itself where that would change nothing."""
    return node if all(new is old for new, old in zip(args, node.args, strict=True)) else node.with_args(args)


def substitute(expr: Expr, values: Mapping[IterDomain, Expr]) -> Expr:
    """Put expressions in the place of free axes."""
    return transformed(expr, lambda node: values.get(node.domain) if isinstance(node, Axis) else None)


def transformed(expr: Expr, change: Callable[[Expr], Expr | None]) -> Expr:
    """`change` gets each node, with its children already changed, and gives another or None."""
    done: dict[Expr, Expr] = {}
    for node in post_order(expr):
        own = rebuilt(node, [done[arg] for arg in node.args])
        done[node] = own if (result := change(own)) is None else result
    return done[expr]


SYMBOLS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=",
    "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>", "neg": "-", "not": "~",
}  # fmt: skip


def _show(expr: Expr, levels: int, bracket: bool = False) -> str:
    """The top levels of an expression, as Python."""
    if isinstance(expr, Const):
        return repr(expr.value)
    if isinstance(expr, Axis | SizeValue):
        return expr.domain.name
    if not levels:
        return "..."
    is_infix = isinstance(expr, Op) and (expr.op in SYMBOLS or expr.op == "cast")
    args = [_show(arg, levels - 1, is_infix) for arg in expr.args]
    if isinstance(expr, Read):
        return f"{expr.tensor.name}[{', '.join(args) or '()'}]"
    if isinstance(expr, Reduce):
        return f"{expr.op}({args[0]}, axis=[{', '.join(axis.name for axis in expr.axes)}])"
    if not isinstance(expr, Op) or not is_infix:
        return f"{getattr(expr, 'op', type(expr).__name__)}({', '.join(args)})"
    if expr.op == "cast":
        return f"{args[0]}.astype({expr.dtype})"
    text = f" {SYMBOLS[expr.op]} ".join(args) if len(args) == 2 else SYMBOLS[expr.op] + args[0]
    return f"({text})" if bracket else text
