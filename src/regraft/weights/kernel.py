"""The fused kernel: load, widen, add, check and round in one vectorised pass, outside the GIL.

It is LLVM IR, compiled for this CPU in a few milliseconds. That needs no C compiler, and it avoids numba's
half second of start-up, which is as long as a 2 GB graft takes on a fast disk.
"""

import ctypes
import platform
from collections.abc import Sequence

import llvmlite.binding as llvm

from regraft.weights.dtypes import BF16, F16, F32, F64, DType
from regraft.weights.jit import Jit, address
from regraft.weights.recipe import Formula, Span

_LANES = 16
_STORED_AS = {BF16: "i16", F16: "half", F32: "float", F64: "double"}
# The bits of the least fp32 magnitude that rounds to infinity. Every NaN's bits are greater.
_OVERFLOW_BITS = {BF16: 0x7F7F8000, F16: 0x477FF000, F32: 0x7F800000}
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64, ctypes.c_float, ctypes.c_float, *[ctypes.c_void_p] * 4)

_Variant = tuple[Formula, DType, tuple[DType, ...]]


def supports_this_cpu() -> bool:
    """Without instructions for fp16, LLVM would call a runtime library that is not linked."""
    return platform.machine() in ("aarch64", "arm64") or bool(llvm.get_host_cpu_features().get("f16c"))


class FusedKernel:
    def __init__(self) -> None:
        self._jit = Jit()

    def __call__(self, span: Span, inputs: Sequence[memoryview], dtype: DType, out: memoryview) -> bool:
        variant = (span.formula, dtype, tuple([tensor.dtype for tensor in span.inputs]))
        function, addresses = self._jit.function(_module, variant, _SIGNATURE), map(address, (out, *inputs))
        return not function(len(out) // dtype.size, span.scale, 1 - span.scale, *addresses, *[0] * (3 - len(inputs)))


def _module(name: str, variant: _Variant) -> str:
    """Whole vectors first, then the values left over, one at a time. Returns non-zero if a result is not finite."""
    arguments = "float %s, float %t, ptr %out, ptr %a, ptr %b, ptr %c"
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
    formula, dtype, input_dtypes = variant
    floats, words = f"<{lanes} x float>", f"<{lanes} x i32>"
    loads = "".join(_load(letter, stored, lanes) for letter, stored in zip("abc", input_dtypes, strict=False))
    return f"""
define internal i32 @{name}(i64 %start, i64 %stop, {arguments}) {{
entry:
  %s.one = insertelement {floats} poison, float %s, i32 0
  %s.all = shufflevector {floats} %s.one, {floats} poison, {words} zeroinitializer
  %t.one = insertelement {floats} poison, float %t, i32 0
  %t.all = shufflevector {floats} %t.one, {floats} poison, {words} zeroinitializer
  br label %test
test:
  %i = phi i64 [%start, %entry], [%next, %body]
  %peak = phi {words} [zeroinitializer, %entry], [%new.peak, %body]
  %more = icmp ult i64 %i, %stop
  br i1 %more, label %body, label %done
body:
  {loads}
  {_arithmetic(formula, floats)}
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


def _load(letter: str, dtype: DType, lanes: int) -> str:
    stored, floats, words = f"<{lanes} x {_STORED_AS[dtype]}>", f"<{lanes} x float>", f"<{lanes} x i32>"
    load = f"""
  %{letter}.at = getelementptr {_STORED_AS[dtype]}, ptr %{letter}, i64 %i
  %{letter}.raw = load {stored}, ptr %{letter}.at, align 1"""
    if dtype == BF16:
        return f"""{load}
  %{letter}.low = zext {stored} %{letter}.raw to {words}
  %{letter}.high = shl {words} %{letter}.low, splat (i32 16)
  %{letter}.f = bitcast {words} %{letter}.high to {floats}"""
    conversion = {F16: "fpext", F32: "bitcast", F64: "fptrunc"}[dtype]
    return f"{load}\n  %{letter}.f = {conversion} {stored} %{letter}.raw to {floats}"


def _arithmetic(formula: Formula, floats: str) -> str:
    steps = {
        Formula.COPY: ["%sum = bitcast {0} %a.f to {0}"],
        Formula.ADD: ["%sb = fmul {0} %s.all, %b.f", "%sum = fadd {0} %a.f, %sb"],
        Formula.ADD_DIFFERENCE: ["%d = fsub {0} %b.f, %c.f", "%sd = fmul {0} %s.all, %d", "%sum = fadd {0} %a.f, %sd"],
        Formula.PAIR: ["%learned = fsub {0} %a.f, %b.f", "%sum = fadd {0} %learned, %c.f"],
        Formula.SCALED_PAIR: [
            "%learned = fsub {0} %a.f, %b.f",
            "%sc = fmul {0} %s.all, %c.f",
            "%tb = fmul {0} %t.all, %b.f",
            "%blend = fadd {0} %sc, %tb",
            "%sum = fadd {0} %learned, %blend",
        ],
    }
    return "\n  ".join(steps[formula]).format(floats)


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
