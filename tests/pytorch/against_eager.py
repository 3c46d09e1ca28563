"""PyTorch's operator samples behind our layers, and random modules, each held to eager PyTorch.

`python -m tests.pytorch.against_eager` runs every operator and many modules.
"""

import copy
import sys
import warnings
from random import Random

import torch
import torch.nn.functional as F
from functorch.compile import aot_function, nop
from torch import nn

from tests.pytorch.evaluated import Backend, assert_alike

# Their results are memory that was never written.
_UNINITIALISED = ("empty", "new_empty", "resize_", "resize_as_")


def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    usable = (op for op in op_db if torch.float32 in op.supported_dtypes("cpu"))
    return [op for op in usable if not op.name.startswith(_UNINITIALISED)]


def through_convolution(x, weight):
    """An identity, so a sample keeps the values that its operator needs, but in channels-last memory."""
    image = x if 3 <= x.ndim <= 5 else x.reshape(1, len(weight), -1)
    convolve = (F.conv1d, F.conv2d, F.conv3d)[image.ndim - 3]
    return convolve(image, weight.view(*weight.shape, *[1] * (image.ndim - 2))).reshape(x.shape)


def check_operator(op, samples):
    """Failures, and how many samples ran. One that PyTorch's own tracing gets wrong says nothing of us."""
    failures, ran = [], 0
    torch.manual_seed(0)
    usable = [each for each in op.sample_inputs("cpu", torch.float32) if _is_usable(each.input)]
    for sample in sorted(usable, key=lambda each: -each.input.ndim)[:: max(1, len(usable) // samples)][
        :samples
    ]:
        x = sample.input.contiguous()
        channels = x.shape[1 if 3 <= x.ndim <= 5 else 0]
        for layer, size in ((through_convolution, channels), (F.linear, x.shape[-1])):

            def model(x, weight, layer=layer, sample=sample):
                return op.op(layer(x, weight), *sample.args, **sample.kwargs)

            backend = Backend()
            ours = aot_function(model, lambda graph, _, backend=backend: backend.rewrite(graph, {1}))
            try:
                eager = _seeded(model, x, torch.eye(size))
            except Exception:
                continue
            fault = _fault(ours, eager, x, torch.eye(size))
            if fault and not _fault(aot_function(model, nop), eager, x, torch.eye(size)):
                failures.append(f"{op.full_name} after {layer.__name__}, on {sample.summary()}: {fault}")
            ran += bool(backend.calls)
    return failures, ran


def _is_usable(x):
    is_dense = isinstance(x, torch.Tensor) and x.layout is torch.strided and x.dtype is torch.float32
    return is_dense and x.ndim and 0 < x.numel() < 20_000 and x.isfinite().all()


def _seeded(function, *inputs):
    torch.manual_seed(1)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        return function(*inputs)


def _fault(function, eager, *inputs):
    try:
        assert_alike(_seeded(function, *inputs), eager)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


_LAYERS = ("self.conv({x})", "self.norm(self.conv({x})).relu()", "self.linear({x})", "self.depthwise({x})")
_VIEWS = (
    "{x}.transpose(1, 3)", "{x}.permute(0, 2, 3, 1)", "{x}.reshape(2, 2, 8, 4).reshape(2, 4, 4, 4)", "{x}.mT",
    "{x}[:, :1].expand(2, 4, 4, 4).clone()", "{x}.flatten(2).unflatten(2, (4, 4))", "{x}.contiguous()",
    "{x}.contiguous(memory_format=torch.channels_last)", "{x}.detach()", "{x}[None][0]",
)  # fmt: skip
_OTHERS = (
    "{x} + {y}", "{x} * 0.5 - self.state", "{x}.softmax(1)", "F.layer_norm({x}, (4,))", "{x} @ {y} / 4",
    "F.group_norm({x}, 2)", "F.scaled_dot_product_attention({x}, {y}[:, :2], {x}[:, 2:], enable_gqa=True)",
    "F.scaled_dot_product_attention({x}, {y}, {y}, is_causal=True)", "{x}.cumsum(2)", "{x}.flip(1)",
    "{x}.atan() + {y}.mean(1, True)", "F.max_pool2d({x}, 3, 1, 1)", "torch.cat([{x}[:, :1], {y}[:, 1:]], 1)",
    "F.dropout({x}, 0.5)", "F.pixel_unshuffle(F.interpolate({x}[:, :1], scale_factor=2), 2)",
)  # fmt: skip
_IN_PLACE = (
    "{x}.mul_(0.5)", "{x}[:, :2].zero_()", "{x}.add_({y}.clone())", "{x}[1].relu_()",
    "self.state.add_({x}.mean())", "self.linear.weight.mul_(0.9)", "torch._dynamo.graph_break()",
)  # fmt: skip
_RESULTS = (
    "{x}",
    "{x}[:, :2]",
    "{x}.mT",
    "{x}[1, 2]",
    "{x}.as_strided((3, 5), (7, 2), 1)",
    "{x}.sum((2, 3))",
)


def random_module(seed):
    """A module over tensors of shape (2, 4, 4, 4), and its source."""
    rng, lines, count = Random(seed), ["def forward(self, v0):"], 1

    def drawn(templates):
        return rng.choice(templates).format(
            x=f"v{max(rng.choices(range(count), k=2))}", y=f"v{rng.randrange(count)}"
        )

    for step in range(rng.randint(4, 9)):
        templates = rng.choices((_LAYERS, _VIEWS, _OTHERS, _IN_PLACE), (3, 2, 3, 2))[0] if step else _LAYERS
        lines.append(
            f"    {drawn(templates)}" if templates is _IN_PLACE else f"    v{count} = {drawn(templates)}"
        )
        count += templates is not _IN_PLACE
    lines.append(f"    return v{count - 1}, {', '.join(drawn(_RESULTS) for _ in range(rng.randint(1, 3)))}")
    namespace = {"torch": torch, "F": F, "__name__": __name__}
    exec(source := "\n".join(lines), namespace)
    torch.manual_seed(seed)
    module = type("Drawn", (nn.Module,), {"forward": namespace["forward"]})()
    module.conv, module.depthwise = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1, groups=4)
    module.norm, module.linear, module.state = nn.BatchNorm2d(4), nn.Linear(4, 4), nn.Buffer(torch.randn(4))
    return module.eval(), source


def check_module(seed):
    module, source = random_module(seed)

    def two_calls(backend):
        """The results, and what the calls did to their inputs and to the module."""
        torch.compiler.reset()
        own = copy.deepcopy(module)
        call = torch.compile(own, backend=backend) if backend else own
        return [(x, call(x)) for x in (torch.randn(2, 4, 4, 4), torch.randn(2, 4, 4, 4))], own.state_dict()

    eager, backend = _seeded(two_calls, None), Backend()
    fault = _fault(two_calls, eager, backend)
    is_ours = fault and not _fault(two_calls, eager, "aot_eager")
    return [f"module {seed}:\n{source}\n{fault}"] if is_ours else [], bool(backend.calls and not fault)


if __name__ == "__main__":
    failed = 0
    for name, checks in {
        "operator samples": (check_operator(op, samples=3) for op in operators()),
        "modules": map(check_module, range(300)),
    }.items():
        ran = 0
        for failures, count in checks:
            ran, failed = ran + count, failed + len(failures)
            for failure in failures:
                print(failure, end="\n\n")
        print(f"{ran} {name} ran through our layers")
    sys.exit(f"{failed} failed" if failed else 0)
