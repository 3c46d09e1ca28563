"""The types and helper functions of one C file. Each is defined when it is first asked for."""

from __future__ import annotations

import re
import textwrap

from ray_msched.codegen.c import templates
from ray_msched.codegen.c.masked import masked_template
from ray_msched.codegen.c.templates import Template
from ray_msched.ir import dtypes
from ray_msched.target.isa import EXTENSIONS

HALVES = ("float16", "bfloat16")
_STORED_AS = {"bool": "uint8", "float16": "uint16", "bfloat16": "uint16"}


def stored_as(dtype: str) -> str:
    return _STORED_AS.get(dtype, dtype)


def worked_as(dtype: str) -> str:
    return "float32" if dtype in HALVES else dtype


def mask_of(dtype: str) -> str:
    """The type of a comparison of vectors: all ones or all zeros in lanes of the operands' size."""
    return f"int{8 * dtypes.itemsize(worked_as(dtype))}"


def scalar_type(dtype: str) -> str:
    return {"float32": "float", "float64": "double", "bool": "int"}.get(dtype, f"{dtype}_t")


def _short(dtype: str, width: int) -> str:
    name = f"{dtype[0]}{8 * dtypes.itemsize(dtype)}"
    return name if width == 1 else f"{name}x{width}"


class Library:
    def __init__(self) -> None:
        self._types: dict[str, str] = {}
        self._functions: dict[str, str] = {}

    def source(self) -> str:
        sections = ["\n".join(self._types.values()), *self._functions.values()]
        return "\n\n".join(section for section in sections if section)

    def wrapping(self, operand: str, dtype: str) -> str:
        """An integer operand in a form whose arithmetic wraps around. In C, -fwrapv sees to that."""
        return operand

    def type(self, dtype: str, width: int = 1) -> str:
        if width == 1:
            return scalar_type(dtype)
        name, size = _short(dtype, width), width * dtypes.itemsize(dtype)
        self._types[name] = f"typedef {scalar_type(dtype)} {name} __attribute__((vector_size({size})));"
        return name

    def unaligned_type(self, dtype: str, width: int) -> str:
        """The type through which a vector is read from and written to an array of its elements."""
        name, size = f"{self.type(dtype, width)}_u", dtypes.itemsize(dtype)
        attributes = f"vector_size({width * size}), aligned({size})"
        self._types[name] = f"typedef {scalar_type(dtype)} {name} __attribute__(({attributes}));"
        return name

    def helper(self, name: str, dtype: str, width: int = 1, active: int | None = None) -> str:
        """The C name of a helper for this type. `load` and `store` touch only `active` lanes."""
        function = f"ms_{name}{active or ''}_{_short(dtype, width)}"
        if name == "splat" and width > 1:  # a macro: inlining so many calls is an eighth of compiling
            text = f"#define {function}(...) (($E)(__VA_ARGS__) - ($T){{0}})"
            self._functions[function] = self._filled(text, dtype, width, width)
        if function not in self._functions:
            template = self._template(name, dtype, width, active or width)
            body = textwrap.indent(textwrap.dedent(template.body).strip("\n"), "  ")
            key = name, _short(dtype, width)
            for macro, builtin, arguments in filter(
                None, (templates.X86_SHORTCUTS.get(key), templates.CLANG_SHORTCUTS.get(key))
            ):
                fast = f"  return ({template.returns}){builtin}{arguments};"
                body = f"#if defined({macro}) && MS_HAS({builtin})\n{fast}\n#else\n{body}\n#endif"
            for extension, (instruction, kind) in templates.EXTENSION_SHORTCUTS.get(key, {}).items():
                operands = f'"+{kind}"(total) : "{kind}"(a), "{kind}"(b)'
                fast = f'  __asm__("{instruction}" : {operands});\n  return total;'
                body = f"#ifdef {EXTENSIONS[extension].macro}\n{fast}\n#else\n{body}\n#endif"
            text = f"MS_HELPER {template.returns} {function}({template.parameters}) {{\n{body}\n}}"
            self._functions[function] = self._filled(text, dtype, width, active or width)
        return function

    def _template(self, name: str, dtype: str, width: int, active: int) -> Template:
        if width == 1:
            return self._scalar_template(name, dtype)
        is_float = dtypes.is_float(dtype)
        table = templates.VECTOR_FLOAT if is_float else templates.VECTOR_INTEGER
        table = templates.VECTOR_FLOAT32 if dtype == "float32" else table
        if name in table:
            return table[name]
        if name.startswith("as_"):
            return self._conversion(dtype, name.removeprefix("as_"), width)
        if name == "first":
            short = self.type(dtype, active)
            return Template("$T x", f"{short} y;\n__builtin_memcpy(&y, &x, sizeof y);\nreturn y;", short)
        if name == "load":
            return Template("const $E *p", f"return ($T){{{', '.join(f'p[{i}]' for i in range(active))}}};")
        if name == "store":
            return Template("$E *p, $T x", f"__builtin_memcpy(p, &x, {active} * sizeof *p);", "void")
        if name in ("load_up_to", "store_up_to"):
            return masked_template(name == "store_up_to", dtypes.itemsize(dtype), width, active)
        if name.startswith("fold_"):
            return self._fold_template(name.removeprefix("fold_"), width)
        scalar = self._scalar_template(name, dtype)
        operands = re.findall(r"\$T (\w+)", scalar.parameters)
        call = f"{self.helper(name, dtype)}({', '.join(f'{operand}[lane]' for operand in operands)})"
        result = "$T" if scalar.returns == "$T" else self.type("float32", width)
        body = f"{result} y = {{0}};\nfor (int lane = 0; lane < {width}; lane++) y[lane] = {call};\nreturn y;"
        return Template(scalar.parameters, body, result)

    def _conversion(self, source: str, dtype: str, width: int) -> Template:
        """Spelled in the ways that gcc makes one or two instructions of."""
        wanted, every = self.type(dtype, width), dtypes.itemsize(source) // dtypes.itemsize(dtype)
        if dtypes.is_float(source) or dtypes.is_float(dtype):
            return Template("$T x", f"return __builtin_convertvector(x, {wanted});", wanted)
        if every == 4 and dtypes.itemsize(source) * width == 32:
            order = ", ".join(str(lane % width * every) for lane in range(every * width))
            whole, mask = (self.type(each, every * width) for each in (dtype, mask_of(dtype)))
            first = self.helper("first", dtype, every * width, width)
            return Template("$T x", f"return {first}(MS_SHUFFLE({mask}, ({whole})x, {order}));", wanted)
        return Template("$T x", f"return ({wanted}){{{', '.join(f'x[{i}]' for i in range(width))}}};", wanted)

    def _scalar_template(self, name: str, dtype: str) -> Template:
        if name in templates.COMPARISONS:
            return templates.COMPARISONS[name]
        if name == "narrow":
            return templates.NARROW_FLOAT64
        if name.endswith(HALVES):
            vector = self.helper(name, "float32", 4)
            source, result = ("uint16", "float32") if name.startswith("from") else ("float32", "uint16")
            body = f"return {vector}(({self.type(source, 4)}){{x}})[0];"
            return Template(f"{scalar_type(source)} x", body, scalar_type(result))
        if dtypes.is_float(dtype):
            return templates.SCALAR_FLOAT[name]
        return (templates.SCALAR_SIGNED if dtypes.is_signed(dtype) else templates.SCALAR_UNSIGNED)[name]

    def _fold_template(self, op: str, width: int) -> Template:
        """Combine the lanes by halves."""
        symbol = {"add": "+", "or": "|", "and": "&"}.get(op)
        lines = []
        for level in range(1, width.bit_length()):
            other = f"MS_SHUFFLE($I, x, {', '.join(str(lane ^ width >> level) for lane in range(width))})"
            lines.append(f"x = x {symbol} {other};" if symbol else f"x = @{op}(x, {other});")
        return Template("$T x", "\n".join([*lines, "return x[0];"]), "$E")

    def _filled(self, text: str, dtype: str, width: int, active: int) -> str:
        types = {"T": dtype, "I": mask_of(dtype), "U": f"u{mask_of(dtype)}", "H": "uint16", "S": "int16"}
        words = {
            "E": scalar_type(dtype),
            "F": "f" if dtype == "float32" else "",
            "MASK": ", ".join(["-1"] * active),
            "BITS": hex(2**active - 1),
            "LANES": str(width),
            "EACH": ", ".join(f"bits[{lane}]" for lane in range(width)),
            "W": self.type("int16", 2 * width) if "$W" in text else "",
        }
        text = re.sub(
            r"\$([A-Z]+)", lambda m: words[m[1]] if m[1] in words else self.type(types[m[1]], width), text
        )
        return re.sub(r"@(\w+)", lambda m: self.helper(m[1], dtype, width), text)
