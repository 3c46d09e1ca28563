"""Loads and stores of a vector's first lanes, whose number is known only as the kernel runs."""

from __future__ import annotations

from ray_msched.codegen.c.templates import Template

_AVX512 = "defined(__AVX512BW__) && defined(__AVX512VL__)"


def masked_template(is_store: bool, item: int, width: int, active: int) -> Template:
    """`count` is at least one, and no more than `active` lanes are touched."""
    size = item * width
    copy = "p[lane] = x[lane]" if is_store else "x[lane] = p[lane]"
    whole = f"__builtin_memcpy({'p, &x' if is_store else '&x, p'}, {active * item})"
    body = f"if (count == {active}) {whole};\nelse for (int lane = 0; lane < count; lane++) {copy};"
    if item >= 4 and size in (16, 32):
        words = ", ".join(str(word * 4 // item) for word in range(size // 4))
        builtin, mask = f"d{'256' * (size == 32)}", f"(words){{{words}}} < (int)count"
        move = (
            f"__builtin_ia32_maskstore{builtin}((void *)p, {mask}, (words)x);"
            if is_store
            else f"x = ($T)__builtin_ia32_maskload{builtin}((const void *)p, {mask});"
        )
        body = _shortcut("defined(__AVX2__)", "int words", size, move, body)
    if size in (16, 32, 64):
        builtin, mask = f"dquqi{8 * size}_mask", f"~0ull >> (64 - count * {item})"
        move = (
            f"__builtin_ia32_store{builtin}((void *)p, (bytes)x, {mask});"
            if is_store
            else f"x = ($T)__builtin_ia32_load{builtin}((const void *)p, (bytes)x, {mask});"
        )
        body = _shortcut(_AVX512, "char bytes", size, move, body)
    body = f"if (count > {active}) count = {active};\n{body}"
    if is_store:
        return Template("$E *p, $T x, int64_t count", body, "void")
    return Template("const $E *p, int64_t count", f"$T x = {{0}};\n{body}\nreturn x;")


def _shortcut(condition: str, vector: str, size: int, move: str, otherwise: str) -> str:
    definition = f"typedef {vector} __attribute__((vector_size({size})));"
    return "\n".join([f"#if {condition}", definition, move, "#else", otherwise, "#endif"])
