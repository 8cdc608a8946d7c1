"""The default kernel for a graft's arithmetic: it converts to fp32, adds, checks for NaN and rounds in one pass.

The pass is vectorised, and runs outside the GIL.

It is LLVM IR, compiled for this CPU in a few milliseconds. That needs no C compiler, and it avoids numba's
half second of start-up, which is as long as a 2 GB graft takes on a fast disk.
"""

import ctypes
import platform
from collections.abc import Sequence
from functools import cache, partial, reduce

import llvmlite.binding as llvm

from regraft.checkpoints.weights.dtypes import BF16, F16, F32, F64, DType
from regraft.checkpoints.weights.jit import address, shared_jit
from regraft.checkpoints.weights.recipe import Formula, Span

_LANES = 16
_STORED_AS = {BF16: "i16", F16: "half", F32: "float", F64: "double"}
# The bits of the least fp32 magnitude that rounds to infinity in each dtype. Every NaN's bits are greater.
_OVERFLOW_BITS = {BF16: 0x7F7F8000, F16: 0x477FF000, F32: 0x7F800000}

_Terms = tuple[tuple[int, int | None], ...]  # A blend's terms without their weights, which are passed as arguments.
_Variant = tuple[Formula, _Terms, DType, tuple[DType, ...]]


def supports_this_cpu() -> bool:
    """True if the CPU has fp16 instructions. Without them, LLVM would call a runtime library that is not linked."""
    return platform.machine() in ("aarch64", "arm64") or bool(llvm.get_host_cpu_features().get("f16c"))


class FusedKernel:
    def __init__(self) -> None:
        self._jit = shared_jit()

    def __call__(self, span: Span, inputs: Sequence[memoryview], dtype: DType, out: memoryview) -> bool:
        weights = [term.weight for term in span.terms] or [span.scale, 1 - span.scale]
        terms = tuple([term[1:] for term in span.terms])
        variant = (span.formula, terms, dtype, tuple([tensor.dtype for tensor in span.inputs]))
        function = self._jit.function(_module, variant, _signature(len(weights), len(inputs)))
        return not function(len(out) // dtype.size, *weights, *map(address, (out, *inputs)))


@cache
def _signature(weights: int, inputs: int) -> object:
    floats, pointers = [ctypes.c_float] * weights, [ctypes.c_void_p] * (1 + inputs)
    return ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64, *floats, *pointers)


def _weights(terms: _Terms) -> list[str]:
    return [f"%w{number}" for number in range(len(terms) or 2)]


def _module(name: str, variant: _Variant) -> str:
    """Returns the LLVM IR of a function that computes a graft's values from its inputs' values.

    `variant` fixes the formula, a blend's terms, the output's dtype and the inputs' dtypes. The function computes 16
    values at a time, and then those left over one by one. It returns non-zero if any result is NaN or infinite.
    """
    _, terms, _, input_dtypes = variant
    pointers = ["%out", *(f"%x{number}" for number in range(len(input_dtypes)))]
    arguments = ", ".join(
        [*(f"float {name_in_ir}" for name_in_ir in _weights(terms)), *(f"ptr {name_in_ir}" for name_in_ir in pointers)]
    )
    return f"""
{_loop(f"{name}.wide", _LANES, variant, arguments)}
{_loop(f"{name}.tail", 1, variant, arguments)}
define i32 @{name}(i64 %count, {arguments}) {{
  %whole = and i64 %count, -{_LANES}
  %wide = call i32 @{name}.wide(i64 0, i64 %whole, {arguments})
  %tail = call i32 @{name}.tail(i64 %whole, i64 %count, {arguments})
  %either = or i32 %wide, %tail
  ret i32 %either
}}"""


def _loop(name: str, lanes: int, variant: _Variant, arguments: str) -> str:
    formula, terms, dtype, input_dtypes = variant
    floats, words = f"<{lanes} x float>", f"<{lanes} x i32>"
    loads = "".join(_load(f"x{number}", stored, lanes) for number, stored in enumerate(input_dtypes))
    splats = "".join(
        f"""
  {weight}.one = insertelement {floats} poison, float {weight}, i32 0
  {weight}.all = shufflevector {floats} {weight}.one, {floats} poison, {words} zeroinitializer"""
        for weight in _weights(terms)
    )
    return f"""
define internal i32 @{name}(i64 %start, i64 %stop, {arguments}) {{
entry:
  {splats}
  br label %test
test:
  %i = phi i64 [%start, %entry], [%next, %body]
  %peak = phi {words} [zeroinitializer, %entry], [%new.peak, %body]
  %more = icmp ult i64 %i, %stop
  br i1 %more, label %body, label %done
body:
  {loads}
  {_arithmetic(formula, terms, floats)}
  %bits = bitcast {floats} %sum to {words}
  %magnitude = and {words} %bits, splat (i32 {0x7FFFFFFF})
  %higher = icmp ugt {words} %magnitude, %peak
  %new.peak = select <{lanes} x i1> %higher, {words} %magnitude, {words} %peak
  {_rounding(dtype, lanes)}
  %out.at = getelementptr {_STORED_AS[dtype]}, ptr %out, i64 %i
  store <{lanes} x {_STORED_AS[dtype]}> %rounded, ptr %out.at, align 1
  %next = add i64 %i, {lanes}
  br label %test
done:
  %over = icmp uge {words} %peak, splat (i32 {_OVERFLOW_BITS[dtype]})
  %mask = bitcast <{lanes} x i1> %over to i{lanes}
  %result = zext i{lanes} %mask to i32
  ret i32 %result
}}"""


def _load(name: str, dtype: DType, lanes: int) -> str:
    stored, floats, words = f"<{lanes} x {_STORED_AS[dtype]}>", f"<{lanes} x float>", f"<{lanes} x i32>"
    load = f"""
  %{name}.at = getelementptr {_STORED_AS[dtype]}, ptr %{name}, i64 %i
  %{name}.raw = load {stored}, ptr %{name}.at, align 1"""
    if dtype == BF16:
        return f"""{load}
  %{name}.low = zext {stored} %{name}.raw to {words}
  %{name}.high = shl {words} %{name}.low, splat (i32 16)
  %{name}.f = bitcast {words} %{name}.high to {floats}"""
    conversion = {F16: "fpext", F32: "bitcast", F64: "fptrunc"}[dtype]
    return f"{load}\n  %{name}.f = {conversion} {stored} %{name}.raw to {floats}"


def _arithmetic(formula: Formula, terms: _Terms, floats: str) -> str:
    """Returns the LLVM IR that applies a graft's formula to the loaded inputs, and leaves the result in %sum."""
    steps: list[str] = []

    def step(operation: str, first: str, second: str) -> str:
        steps.append(f"%step{len(steps)} = {operation} {floats} {first}, {second}")
        return f"%step{len(steps) - 1}"

    add, subtract, multiply = (partial(step, operation) for operation in ("fadd", "fsub", "fmul"))
    a, b, c, s, one_minus_s = "%x0.f", "%x1.f", "%x2.f", "%w0.all", "%w1.all"
    match formula:
        case Formula.COPY:
            result = a
        case Formula.ADD:
            result = add(a, multiply(s, b))
        case Formula.PAIR:
            result = add(subtract(a, b), c)
        case Formula.SCALED_PAIR:
            result = add(subtract(a, b), add(multiply(s, c), multiply(one_minus_s, b)))
        case Formula.BLEND:
            changes = [f"%x{x}.f" if y is None else subtract(f"%x{x}.f", f"%x{y}.f") for x, y in terms]
            result = add(a, reduce(add, [multiply(f"%w{number}.all", change) for number, change in enumerate(changes)]))
    return "\n  ".join([*steps, f"%sum = bitcast {floats} {result} to {floats}"])


def _rounding(dtype: DType, lanes: int) -> str:
    floats, words = f"<{lanes} x float>", f"<{lanes} x i32>"
    if dtype != BF16:
        return f"%rounded = {'fptrunc' if dtype == F16 else 'bitcast'} {floats} %sum to <{lanes} x {_STORED_AS[dtype]}>"
    # In integers, because the CPU's own bf16 conversion flushes subnormals to zero.
    return f"""
  %kept = lshr {words} %bits, splat (i32 16)
  %odd = and {words} %kept, splat (i32 1)
  %nudge = add {words} %odd, splat (i32 {0x7FFF})
  %nudged = add {words} %bits, %nudge
  %top = lshr {words} %nudged, splat (i32 16)
  %rounded = trunc {words} %top to <{lanes} x i16>"""
