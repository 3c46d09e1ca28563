"""Random computations, with inputs to run them on."""

import operator
from functools import reduce
from math import prod

import numpy as np

import ray_msched as ms
from ray_msched.ir.affine import as_index
from ray_msched.ir.dtypes import DTYPES, is_float, is_signed, numpy_dtype
from ray_msched.ir.expr import Const
from ray_msched.schedule.sampling import divisors

_EXTENTS = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 13, 15, 16, 17, 24, 31, 33, 37, 67, 131)
_MAX_ELEMENTS = 3000
_MAX_STEPS = 20_000
_RING = (operator.add, operator.add, operator.mul, operator.sub, ms.maximum)
_BINARY = (
    *_RING,
    *(ms.minimum, ms.pow, operator.truediv, operator.floordiv, operator.mod),
    *(operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift),
)
_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
_UNARY = (operator.neg, operator.invert, ms.abs, ms.floor, ms.round)
_MATHS = (ms.exp, ms.log, ms.sqrt, ms.sin, ms.cos, ms.tanh, ms.erf)


def random_case(rng):
    """A DAG and its inputs. An index among those may be out of range only where an output depends on it."""
    builder = _Builder(rng)
    if rng.random() < 0.08:
        dag = _named_workload(rng)
        builder.is_plain = True
        return dag, [builder.inputs[builder.new_input(each.shape, each.dtype)] for each in dag.inputs]
    for _ in range(rng.choice((1, 1, 1, 2, 2, 2, 2, 3, 3, 4))):
        builder.add_stage()
    outputs = [builder.stages[-1]]
    if rng.random() < 0.25:
        outputs += rng.choices([*builder.stages, *builder.inputs], k=rng.randint(1, 2))
    if rng.random() < 0.04:
        outputs.append(builder.unproved_gather())
    return ms.ComputeDAG(list(builder.inputs), outputs), list(builder.inputs.values())


def exact_reduction(rng):
    """A long one over small whole numbers, in which every lost or repeated term shows."""
    builder = _Builder(rng)
    builder.is_plain, builder.dtype = True, rng.choice(("float32", "float32", "float32", "int32"))
    shape = [rng.randint(2, 21) for _ in range(rng.randint(1, 2))]
    axes = [ms.reduce_axis(rng.randint(2, most)) for most in (5, 60)[-rng.randint(1, 2) :]]

    def body(*i):
        reads = [[*rng.sample(i, rng.randint(0, len(i))), *axes] for _ in range(2)]
        first, second = (builder.new_input([axis.extent for axis in each])[each] for each in reads)
        return builder.reduced(first * second + 1, axes)

    output = ms.compute(shape, body)
    return ms.ComputeDAG(list(builder.inputs), [output]), list(builder.inputs.values())


def _named_workload(rng):
    """A small one of the kinds that get register tiles, packing and row fusion."""
    m, n, k = rng.choices(_EXTENTS[:-1], k=3)
    window = f"h={rng.randint(3, 7)},w={rng.randint(3, 13)},stride={rng.randint(1, 2)}"
    channels = f"ci={rng.randint(1, 5)},co={n}"
    constant = f"constant={rng.choice(('true', 'false'))}"
    specs = (
        f"matmul:m={m},n={n},k={k},{constant}",
        f"dense:m={m},n={n},k={k},{constant}",
        f"conv2d:{window},{channels},bias=true,activation=relu,{constant}",
        f"conv2d_transpose:{window},{channels}",
        f"depthwise_conv2d:{window},c={n}",
        f"max_pool2d:{window},c={n}",
        f"softmax:m={m},n={n}",
        f"layer_norm:m={m},n={n}",
        f"attention:heads=2,seq={m},dim={k},causal=true",
    )
    return ms.workload(f"{rng.choice(specs)},dtype={rng.choice(('float32',) * 4 + ('float64', 'float16'))}")


class _Builder:
    def __init__(self, rng):
        self.rng = rng
        self.data = np.random.default_rng(rng.getrandbits(32))
        self.dtype = rng.choice(("float32",) * 8 + DTYPES)
        self.is_plain = rng.random() < 0.5  # exact arithmetic in one type, so that no wrong term hides
        self.inputs = {}
        self.stages = []

    def add_stage(self):
        rng = self.rng
        if self.stages:
            source = self.stages[-1] if rng.random() < 0.8 else rng.choice(self.stages)
        else:
            source = self.new_input(self.shape(rng.choice((0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 4))))
        kinds = (
            self.elementwise,
            self.rearranged,
            self.stencil,
            self.reduction,
            self.reshaped,
            self.sourceless,
        )
        (kind,) = rng.choices(kinds, (5, 4, 5 if self.stages else 0, 7, 1.5, 0.4))
        self.stages.append(kind(source))

    def shape(self, rank):
        while prod(shape := [self.extent() for _ in range(rank)]) > _MAX_ELEMENTS:
            pass
        return tuple(shape)

    def extent(self):
        return 0 if self.rng.random() < 0.008 else self.rng.choice(_EXTENTS)

    def new_input(self, shape, dtype=None, values=None):
        rng = self.rng
        dtype = dtype or (self.dtype if self.is_plain or rng.random() < 0.7 else rng.choice(DTYPES))
        if values is None:
            values = self.data.integers(-4 if is_float(dtype) or is_signed(dtype) else 0, 5, shape)
            if dtype == "bool":
                values = self.data.random(shape) < rng.choice((0.05, 0.5, 0.95))
            elif not self.is_plain and rng.random() < 0.4:
                wide = self.data.integers(-(2**63), 2**63, shape)
                values = self.data.normal(0, 2, shape) if is_float(dtype) else wide
            if is_float(dtype) and prod(shape) > 3 and rng.random() < 0.06:
                values = values.astype(float)
                values.flat[rng.randrange(values.size)] = rng.choice((np.inf, -np.inf, np.nan))
        tensor = ms.placeholder(shape, dtype, f"in{len(self.inputs)}", constant=rng.random() < 0.25)
        self.inputs[tensor] = np.asarray(values).astype(numpy_dtype(dtype))
        return tensor

    def compute(self, shape, function):
        return ms.compute(shape, function, f"t{len(self.stages)}")

    def elementwise(self, source):
        order = list(range(source.ndim))
        if self.rng.random() < 0.3:
            self.rng.shuffle(order)
        return self.compute(
            [source.shape[dim] for dim in order],
            lambda *i: self.combined(source[[i[order.index(dim)] for dim in range(source.ndim)]], i),
        )

    def rearranged(self, source):
        """Shifts, strides, padding, repeats and broadcasts."""
        rng = self.rng
        shape = [rng.choice((n, n, n + 2, max(n - 2, 1), -(-n // 2), 2 * n)) for n in source.shape]
        shape += [self.extent()] * (rng.random() < 0.25)
        if prod(shape) > _MAX_ELEMENTS:
            shape = list(source.shape)
        order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else list(range(len(shape)))

        def body(*i):
            along = [i[order.index(dim)] for dim in range(source.ndim)]
            reads = [self.read(source, i, along, odd=0.7) for _ in range(rng.choice((1, 1, 1, 2, 3)))]
            return self.combined(reduce(operator.add, reads), i)

        return self.compute([shape[dim] for dim in order], body)

    def stencil(self, source):
        """Neighbouring elements of one stage, whose region must then cover them all."""

        def body(*i):
            places = [[axis + self.rng.randint(-1, 2) for axis in i] for _ in range(2)]
            return operator.add(*(self.read(source, i, place, odd=0) for place in places))

        return self.compute(source.shape, body)

    def reduction(self, source):
        """Over whole axes, as in a product of matrices, or over windows, as in a convolution."""
        rng = self.rng
        roles = [rng.choice(("keep", "keep", "reduce", "reduce", "window")) for _ in source.shape]
        shape = [n for n, role in zip(source.shape, roles, strict=True) if role != "reduce"]
        steps = prod(source.shape) * 3 ** roles.count("window")
        extra = self.extent()
        if rng.random() < 0.5 and steps * extra <= _MAX_STEPS and prod(shape) * extra <= _MAX_ELEMENTS:
            shape.append(extra)

        def body(*i):
            spatial, axes, along = iter(i), [], []
            for extent, role in zip(source.shape, roles, strict=True):
                if role != "keep":
                    axes.append(ms.reduce_axis(extent if role == "reduce" else rng.randint(1, 3)))
                if role == "window":
                    along.append(next(spatial) * rng.choice((1, 1, 2)) + axes[-1] - rng.randint(0, 1))
                else:
                    along.append(axes[-1] if role == "reduce" else next(spatial))
            axes = axes or [ms.reduce_axis(rng.randint(1, 5))]
            term = self.read(source, [*i, *axes], along, odd=0.1)
            if "window" in roles and rng.random() < 0.5:
                weighted = [*axes, *i[-1:]]
                return ms.sum(term * self.new_input([axis.extent for axis in weighted])[weighted], axes)
            term = self.combined(term, [*i, *axes])
            if len(axes) > 1 and rng.random() < 0.2:
                term = self.combined(self.reduced(term, [axes.pop()]), [*i, *axes])
            if rng.random() < 0.12:
                term = ms.where(self.index_test([*i, *axes]), term, numpy_dtype(term.dtype).type(0))
            total = self.reduced(term, axes)
            return self.combined(total, i) if rng.random() < 0.25 else total

        return self.compute(shape, body)

    def reduced(self, term, axes):
        is_empty = any(axis.extent == 0 for axis in axes)
        return (ms.sum if is_empty else self.rng.choice((ms.sum,) * 5 + (ms.max, ms.min)))(term, axes)

    def reshaped(self, source):
        left, shape = prod(source.shape), []
        for _ in range(self.rng.randint(0, 2) if left else 0):
            shape.append(self.rng.choice(divisors(left)))
            left //= shape[-1]
        return ms.reshape(source, (*shape, left))

    def sourceless(self, source):
        return self.compute(source.shape, lambda *i: self.index_value(i).astype(self.dtype))

    def unproved_gather(self):
        """Through a computed index, which only the kernel can find out of range."""
        table, extent = self.new_input((self.rng.randint(8, 40),)), self.rng.randint(1, 20)
        if self.rng.random() < 0.5:
            places = ms.compute((extent,), lambda i: i * 2 + self.rng.randint(-1, 3))
        else:
            given = self.new_input((extent,), "int32", self.data.integers(0, table.shape[0], extent))
            places = ms.compute((extent,), lambda i: given[i] + self.rng.randint(-1, 1))
        return ms.compute((extent,), lambda i: table[places[i]], "gathered")

    def read(self, tensor, axes, along, odd):
        """A read near the indices `along`, guarded where it may fall outside."""
        indices, tests = [], []
        for index, extent in zip(along, tensor.shape, strict=True):
            if extent and self.rng.random() < odd:
                index = self.disturbed(index, extent, axes)
            indices.append(index)
            if (affine := as_index(index)) is not None:
                low, high = affine.bounds()
                tests += [index >= 0] * (low < 0) + [index < extent] * (high >= extent)
        if not tests:
            return tensor[indices]
        inside, fill = (
            reduce(operator.and_, tests),
            numpy_dtype(tensor.dtype).type(self.rng.choice((0, 0, 1))),
        )
        if self.rng.random() < 0.2:
            return ms.where(reduce(operator.or_, [~test for test in tests]), fill, tensor[indices])
        return ms.where(inside, tensor[indices], fill)

    def disturbed(self, index, extent, axes):
        rng = self.rng
        shift, factor = rng.randint(-3, 3), rng.randint(2, 5)
        other = rng.choice(axes) if axes else index
        return rng.choice(
            (
                lambda: index + shift,
                lambda: index + shift,
                lambda: index - 1,
                lambda: index * 2 + rng.randint(-1, 1),
                lambda: extent - 1 - index,
                lambda: (index + shift) // factor,
                lambda: (index + shift) % factor,
                lambda: (index * factor + other + shift) % extent,
                lambda: (index + other * factor) // 2,
                lambda: index - other,
                lambda: index * 0 + rng.randrange(extent),
                lambda: ms.minimum(ms.maximum(index + shift, 0), extent - 1),
                lambda: self.from_data(extent, axes),
            )
        )()

    def from_data(self, extent, axes):
        rng = self.rng
        chosen = rng.sample(list(axes), min(len(axes), rng.randint(0, 2)))
        shape, dtype = [axis.extent for axis in chosen], rng.choice(("int64", "int32", "uint8", "int16"))
        places = self.new_input(shape, dtype, self.data.integers(0, min(extent, 256), shape))
        if rng.random() < 0.3:
            places = ms.compute(shape, lambda *i: (places[i].astype("int64") + 1) % extent)
        return places[chosen].astype("int64")

    def index_value(self, axes):
        total = sum((axis * self.rng.randint(-2, 3) for axis in axes), Const(1, "int64"))
        return self.rng.choice((total, total, total, total % 5, total // 3, ms.abs(total)))

    def index_test(self, axes):
        test = self.rng.choice(_COMPARISONS)(self.index_value(axes), self.rng.randint(-1, 6))
        if self.rng.random() < 0.3:
            return self.rng.choice((operator.and_, operator.or_))(test, self.index_test(axes))
        return test

    def operand(self, axes):
        rng = self.rng
        choice = rng.random()
        if choice < 0.15:
            return rng.choice((1, 2, 3) if self.is_plain else (0, 1, 2, 3, 7, -1, 0.5, -2.25, True))
        if choice < 0.22:
            return self.index_value(axes).astype(self.dtype)
        known = [t for t in (*self.stages, *self.stages, *self.inputs) if t.dtype == self.dtype]
        if choice < 0.6 and known and axes:
            tensor = rng.choice(known)
            along = [rng.choice([a for a in axes if a.extent == n] or axes) for n in tensor.shape]
            return self.read(tensor, axes, along, odd=0.15)
        chosen = [axis for axis in axes if rng.random() < 0.7]
        if rng.random() < 0.4:
            rng.shuffle(chosen)
        return self.new_input([axis.extent for axis in chosen])[chosen]

    def combined(self, value, axes):
        for _ in range(self.rng.choice((0, 0, 1, 1, 1, 2) if self.is_plain else (0, 1, 1, 2, 3))):
            try:
                value = self.operation(value, axes)
            except ms.Error:  # these types do not combine so
                continue
        return value

    def operation(self, value, axes):
        rng = self.rng
        choice = rng.random()
        if choice < 0.08:
            return ms.where(self.index_test(axes), value, self.operand(axes))
        if self.is_plain:
            return rng.choice(_RING)(value, self.operand(axes))
        if choice < 0.22:
            return value.astype(rng.choice(DTYPES))
        if choice < 0.36:
            return rng.choice(_UNARY + _MATHS)(value)
        if choice < 0.5:
            test = rng.choice(_COMPARISONS)(value, self.operand(axes))
            return test if rng.random() < 0.3 else ms.where(test, self.operand(axes), value)
        return rng.choice(_BINARY)(*rng.sample([value, self.operand(axes)], 2))
