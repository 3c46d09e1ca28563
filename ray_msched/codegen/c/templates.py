"""The helper functions that generated C may call, as templates over a type.

`$T` is the type; for a vector, `$E` is its element, and `$I` and `$U` are the signed and unsigned
vectors of the same layout. `@name` is the helper of that name for the same type.
"""

from __future__ import annotations

from typing import NamedTuple

from ray_msched.ir import promotion
from ray_msched.ir.expr import SYMBOLS


class Template(NamedTuple):
    parameters: str
    body: str
    returns: str = "$T"


def _unary(body: str) -> Template:
    return Template("$T x", body)


def _binary(body: str) -> Template:
    return Template("$T a, $T b", body)


_RELATIONS = {name: SYMBOLS[name] for name in promotion.COMPARISONS}
# As calls, so that a compiler does not warn of a user's `x == x`, and may still warn of our own tests.
COMPARISONS = {
    name: Template("$T a, $T b", f"return a {sign} b;", "int") for name, sign in _RELATIONS.items()
}

# NumPy's results, where C's differ or are undefined. `$F` is the suffix of a maths builtin.
SCALAR_FLOAT = {
    **{name: _unary(f"return __builtin_{name}$F(x);") for name in ("floor", *promotion.MATHS)},
    "abs": _unary("return __builtin_fabs$F(x);"),
    "round": _unary("return __builtin_rint$F(x);"),
    "pow": _binary("return __builtin_pow$F(a, b);"),
    "maximum": _binary("return a > b || a != a ? a : b;"),
    "minimum": _binary("return a < b || a != a ? a : b;"),
    "mod": _binary("""
        $T rest = __builtin_fmod$F(a, b);
        if (rest == 0) return __builtin_copysign$F(($T)0, b);
        return (rest < 0) != (b < 0) ? rest + b : rest;"""),
    "floordiv": _binary("""
        if (b == 0) return a / b;
        $T rest = __builtin_fmod$F(a, b), quotient = (a - rest) / b;
        if (rest != 0 && (rest < 0) != (b < 0)) quotient -= 1;
        if (quotient == 0) return __builtin_copysign$F(($T)0, a / b);
        $T whole = __builtin_floor$F(quotient);
        return quotient - whole > 0.5 ? whole + 1 : whole;"""),
}

_SCALAR_INTEGER = {
    "maximum": _binary("return a > b ? a : b;"),
    "minimum": _binary("return a < b ? a : b;"),
    "shl": _binary("return (uint64_t)b < 8 * sizeof a ? ($T)((uint64_t)a << b) : 0;"),
    "pow": _binary("""
        uint64_t result = 1, base = (uint64_t)a;
        for (uint64_t left = (uint64_t)b; left; left >>= 1, base *= base)
          if (left & 1) result *= base;
        return ($T)result;"""),
}

_BYTE_PRODUCTS = (
    "for (int by = 0; by < 32; by += 8) total += ($T)({} >> 24) * (($T)(($U)b << by) >> 24);\nreturn total;"
)
_DOTS_OF_BYTES = {
    "dot8_onto": Template("$T total, $T a, $T b", _BYTE_PRODUCTS.format("($T)(($U)a << by)")),
    "udot8_onto": Template("$T total, $T a, $T b", _BYTE_PRODUCTS.format("($U)a << by")),
    **{name: _binary(f"return @{name}_onto(($T){{0}}, a, b);") for name in ("dot8", "udot8")},
}

SCALAR_SIGNED = {
    **_SCALAR_INTEGER,
    **_DOTS_OF_BYTES,
    "dot16": _binary("return ($T)((uint32_t)((int16_t)a * (int16_t)b) + (uint32_t)((a >> 16) * (b >> 16)));"),
    "abs": _unary("return x < 0 ? ($T)-(uint64_t)x : x;"),
    "shr": _binary("return (uint64_t)b < 8 * sizeof a ? a >> b : -(a < 0);"),
    "mod": _binary("""
        if (b == 0 || b == -1) return 0;
        $T rest = a % b;
        return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;"""),
    "floordiv": _binary("""
        if (b == 0 || b == -1) return ($T)((uint64_t)a * (uint64_t)b);
        return a / b - (a % b != 0 && (a < 0) != (b < 0));"""),
}

SCALAR_UNSIGNED = {
    **_SCALAR_INTEGER,
    "abs": _unary("return x;"),
    "shr": _binary("return b < 8 * sizeof a ? a >> b : 0;"),
    "mod": _binary("return b ? a % b : 0;"),
    "floordiv": _binary("return b ? a / b : 0;"),
}

# Whatever has no vector form runs its scalar form on each lane.
VECTOR = {
    **{name: Template("$T a, $T b", f"return ($I)(a {sign} b);", "$I") for name, sign in _RELATIONS.items()},
    "select": Template("$I mask, $T a, $T b", "return ($T)((mask & ($I)a) | (~mask & ($I)b));"),
    "abs": _unary("return @select(($I)(x < 0), -x, x);"),
}

# A compiler knows these loops for single instructions, and does not know the selects.
_EACH_LANE = "$T y;\nfor (int lane = 0; lane < $LANES; lane++) y[lane] = {};\nreturn y;"
VECTOR_INTEGER = {
    **VECTOR,
    **_DOTS_OF_BYTES,
    "dot16": _binary("return (($T)(($U)a << 16) >> 16) * (($T)(($U)b << 16) >> 16) + (a >> 16) * (b >> 16);"),
    "maximum": _binary(_EACH_LANE.format("a[lane] > b[lane] ? a[lane] : b[lane]")),
    "minimum": _binary(_EACH_LANE.format("a[lane] < b[lane] ? a[lane] : b[lane]")),
}

VECTOR_FLOAT = {
    **VECTOR,
    # These give `a` if either is a NaN.
    "larger": _binary("return @select(($I)(b > a), b, a);"),
    "smaller": _binary("return @select(($I)(b < a), b, a);"),
    # All ones is a NaN, so a NaN in `b` needs no second blend.
    "maximum": _binary("return ($T)(($I)@larger(a, b) | ($I)(b != b));"),
    "minimum": _binary("return ($T)(($I)@smaller(a, b) | ($I)(b != b));"),
    "abs": _unary("return ($T)(($U)x << 1 >> 1);"),
    "with_sign": Template("$T size, $T x", "return ($T)(($I)size | (($I)x ^ ($I)@abs(x)));"),
}

# The polynomials are minimax fits whose own error is under 0.1 ulp.
VECTOR_FLOAT32 = {
    **VECTOR_FLOAT,
    "nibble": Template(
        "$I bits, $I centre",
        """
        #ifdef __clang__
        return __builtin_convertvector((bits & 15) - centre, $T);
        #else
        $I codes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
        return __builtin_shuffle(__builtin_convertvector(codes - centre, $T), bits);
        #endif""",
    ),
    "round": _unary("""
        $T size = @abs(x);
        return @select(size < 0x1p23f, @with_sign(size + 0x1p23f - 0x1p23f, x), x);"""),
    "floor": _unary("""
        $T nearest = @round(x);
        return @select(nearest > x, nearest - 1.0f, nearest);"""),
    "exp": _unary("""
        $I vanishes = x < -104.0f;
        x = ($T)(~vanishes & ($I)@smaller(x, @splat(89.0f)));
        $T shifted = x * 1.44269504f + (0x1.8p23f + 254), n = shifted - (0x1.8p23f + 254);
        $T r = x - n * 0x1.62ep-1f - n * 0x1.0bfbe8p-15f;
        $T p = r * 0.00138145597f + 0.00836873558f;
        p = ((p * r + 0.0416683899f) * r + 0.166665205f) * r + 0.499999934f;
        p = (p * r + 1.0f) * r + 1.0f;
        return ($T)(~vanishes & ($I)@scaled(p, n, ($U)shifted));"""),
    # x * 2^n, in two halves to reach the subnormals. `biased` ends in n + 254, the bias of two exponents.
    "scaled": Template(
        "$T x, $T n, $U biased",
        """
        $U half = biased >> 1 << 23, rest = (biased << 23) - half;
        return x * ($T)half * ($T)rest;""",
    ),
    "log": _unary("""
        $I tiny = x < 0x1p-126f;
        $U bits = ($U)@select(tiny, x * 0x1p23f, x) - 0x3f3504f3u;
        $T n = __builtin_convertvector((($I)bits >> 23) + (tiny & -23), $T);
        $T f = ($T)((bits & 0x7fffffu) + 0x3f3504f3u) - 1.0f;
        $T p = ((f * -0.0763449302f + 0.127615756f) * f - 0.131601831f) * f + 0.142017582f;
        p = (((p * f - 0.166233573f) * f + 0.200012269f) * f - 0.25000821f) * f + 0.333333317f;
        $T y = (p * f - 0.5f) * (f * f) + n * 0x1.0bfbe8p-15f + f + n * 0x1.62ep-1f;
        y = @select(x < __builtin_inff(), y, x);
        return ($T)(($I)@select(x == 0.0f, @splat(-__builtin_inff()), y) | (x < 0.0f));"""),
    "tanh": _unary("""
        $T size = @abs(x), s = x * x;
        $T p = (s * -0.00571704451f + 0.0206505868f) * s - 0.0537434979f;
        p = ((p * s + 0.133314913f) * s - 0.333332839f) * s * size + size;
        return @with_sign(@select(size < 0.625f, p, 1.0f - 2.0f / (@exp(size + size) + 1.0f)), x);"""),
    "erf": _unary("""
        $T size = @abs(x), s = x * x, t = @smaller(size, @splat(4.0f)) - 1.0f;
        $T p = ((s * 7.88912282e-5f - 0.000802084226f) * s + 0.00518953545f) * s - 0.0268544446f;
        p = (((p * s + 0.112836002f) * s - 0.376126271f) * s + 0.128379166f) * size + size;
        $T q = ((t * 0.000185574072f - 0.00182616346f) * t + 0.00989089223f) * t - 0.0415006884f;
        q = ((q * t - 0.843118336f) * t - 2.63896682f) * t - 1.84960552f;
        return @with_sign(@select(size < 1.0f, p, 1.0f - @exp(q)), x);"""),
    # The 16-bit floats are worked on as float32; `$H` holds their bits.
    "from_bfloat16": Template(
        "$H bits",
        "return ($T)(($U){$EACH} << 16);",
    ),
    "to_bfloat16": Template(
        "$T x",
        """
        $U nearest = (($U)x + 0x7fffu + (($U)x >> 16 & 1u)) >> 16, is_nan = ($U)(x != x);
        return __builtin_convertvector((nearest & ~is_nan) | (is_nan & 0x7fc0u), $H);""",
        "$H",
    ),
    "from_float16": Template(
        "$H bits",
        """
        $U wide = __builtin_convertvector(bits, $U), size = (wide & 0x7fffu) << 13;
        $U special = ($U)(($I)size >= 0x0f800000) & 0x7f800000u;
        return ($T)(($U)(($T)size * 0x1p112f) | special | (wide & 0x8000u) << 16);""",
    ),
    "to_float16": Template(
        "$T x",
        """
        $T size = @abs(x);
        $U normal = (($U)size - 0x38000000u + 0xfffu + (($U)size >> 13 & 1u)) >> 13;
        $U subnormal = ($U)(size + 0.5f) - 0x3f000000u;
        $U bits = ($U)@select(size < 0x1p-14f, ($T)subnormal, ($T)normal);
        bits = ($U)@select(size < 65520.0f, ($T)bits, ($T)((($U)(x != x) & 0x200u) | 0x7c00u));
        return __builtin_convertvector(bits | (($U)x >> 16 & 0x8000u), $H);""",
        "$H",
    ),
}

# Rounding to odd first makes the second rounding, to a 16-bit float, as good as a direct one.
NARROW_FLOAT64 = Template(
    "$T x",
    """
    union { float value; uint32_t bits; } near = {(float)x};
    if (near.value != x && x == x)
      near.bits = (near.bits - (__builtin_fabs(near.value) > __builtin_fabs(x))) | 1;
    return near.value;""",
    "float",
)

# One x86 instruction where the portable form takes many: (helper, type) -> macro, builtin, call.
# These are builtins because including immintrin.h would make every compile several times longer.
# The last argument of scalef keeps the current rounding mode.
X86_SHORTCUTS = {
    ("sqrt", "f32x4"): ("__SSE__", "__builtin_ia32_sqrtps", "(x)"),
    ("sqrt", "f32x8"): ("__AVX__", "__builtin_ia32_sqrtps256", "(x)"),
    ("larger", "f32x4"): ("__SSE__", "__builtin_ia32_maxps", "(b, a)"),
    ("larger", "f32x8"): ("__AVX__", "__builtin_ia32_maxps256", "(b, a)"),
    ("smaller", "f32x4"): ("__SSE__", "__builtin_ia32_minps", "(b, a)"),
    ("smaller", "f32x8"): ("__AVX__", "__builtin_ia32_minps256", "(b, a)"),
    ("scaled", "f32x16"): ("__AVX512F__", "__builtin_ia32_scalefps512_mask", "(x, n, x, $BITS, 4)"),
    ("from_float16", "f32x8"): ("__F16C__", "__builtin_ia32_vcvtph2ps256", "(($S)bits)"),
    ("to_float16", "f32x8"): ("__F16C__", "__builtin_ia32_vcvtps2ph256", "(x, 0)"),
    ("dot16", "i32x4"): ("__SSE2__", "__builtin_ia32_pmaddwd128", "(($W)a, ($W)b)"),
    ("dot16", "i32x8"): ("__AVX2__", "__builtin_ia32_pmaddwd256", "(($W)a, ($W)b)"),
    ("dot16", "i32x16"): ("__AVX512BW__", "__builtin_ia32_pmaddwd512_mask", "(($W)a, ($W)b, a, $BITS)"),
    ("load", "f32x4"): ("__AVX__", "__builtin_ia32_maskloadps", "((const $T *)p, ($I){$MASK})"),
    ("load", "f32x8"): ("__AVX__", "__builtin_ia32_maskloadps256", "((const $T *)p, ($I){$MASK})"),
    ("load", "f32x16"): ("__AVX512F__", "__builtin_ia32_loadups512_mask", "(p, ($T){0}, $BITS)"),
}
CLANG_SHORTCUTS = {("dot16", "i32x16"): ("__AVX512BW__", "__builtin_ia32_pmaddwd512", "(($W)a, ($W)b)")}

# (helper, type) -> for each extension that has it, the instruction and its kind of register. None saturates.
_VNNI = "vpdpbusd %2, %1, %0"
EXTENSION_SHORTCUTS = {
    ("dot8_onto", "i32x4"): {"dotprod": ("sdot %0.4s, %1.16b, %2.16b", "w")},
    ("udot8_onto", "i32x16"): {"avx512vnni": (_VNNI, "v")},
    **{
        ("udot8_onto", each): {"avx512vnni": (_VNNI, "v"), "avxvnni": ("%{vex%} " + _VNNI, "x")}
        for each in ("i32x4", "i32x8")
    },
}
