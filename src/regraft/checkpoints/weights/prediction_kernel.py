"""The kernel that predicts a checkpoint's values while its undo record is written.

The graft's kernel then has to rebuild the checkpoint from that record. So this kernel shares no arithmetic with that
one, and also widens and rounds by other methods. It compiles only what most predictions need: a blend of bf16 and fp32
values. The numpy kernel, which is several times slower, computes the rest.
"""

import ctypes
from collections.abc import Sequence

from regraft.checkpoints.weights.dtypes import BF16, F32, DType
from regraft.checkpoints.weights.jit import address, shared_jit
from regraft.checkpoints.weights.numpy_kernel import NumpyKernel
from regraft.checkpoints.weights.recipe import Formula, Span

_STEP = 16
_FLOATS, _WORDS, _HALVES = (f"<{_STEP} x {element}>" for element in ("float", "i32", "i16"))
# The compiled function takes the number of steps, an array of weights, and an array of the inputs' addresses that ends
# with the output's.
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)

# The indices of each term's inputs, and the inputs' dtypes followed by the output's.
_Variant = tuple[tuple[tuple[int, int | None], ...], tuple[DType, ...]]


class PredictionKernel:
    """Applies a span's formula to buffers, and gives the numpy kernel's bits. It does not report NaN or infinity."""

    def __init__(self) -> None:
        self._jit, self._numpy = shared_jit(), NumpyKernel()

    def __call__(self, span: Span, inputs: Sequence[memoryview], dtype: DType, out: memoryview) -> bool:
        buffers, dtypes = (*inputs, out), (*[tensor.dtype for tensor in span.inputs], dtype)
        is_compiled = span.formula in (Formula.COPY, Formula.BLEND) and {*dtypes} <= {BF16, F32}
        steps = len(out) // dtype.size // _STEP if is_compiled else 0
        if steps:
            weights = (ctypes.c_float * len(span.terms))(*[term.weight for term in span.terms])
            addresses = (ctypes.c_void_p * len(buffers))(*map(address, buffers))
            variant = tuple([(term.x, term.y) for term in span.terms]), dtypes
            self._jit.function(_predicting, variant, _SIGNATURE)(steps, weights, addresses)
        if steps * _STEP * dtype.size < len(out):
            rest = [buffer[steps * _STEP * stored.size :] for buffer, stored in zip(buffers, dtypes, strict=True)]
            self._numpy(span, rest[:-1], dtype, rest[-1])
        return True


def _predicting(name: str, variant: _Variant) -> str:
    """Returns the LLVM IR of a function that adds the sum of the weighted terms to the first input."""
    terms, dtypes = variant
    before, body = "", ""
    for number, dtype in enumerate(dtypes):
        before += f"""
  %slot{number} = getelementptr ptr, ptr %addresses, i64 {number}
  %buffer{number} = load ptr, ptr %slot{number}"""
        body += f"\n  %at{number} = getelementptr [{_STEP * dtype.size} x i8], ptr %buffer{number}, i64 %step"
    body += "".join(_widened(number, dtype) for number, dtype in enumerate(dtypes[:-1]))
    total = ""
    for number, (x, y) in enumerate(terms):
        before += f"""
  %weight{number}.at = getelementptr float, ptr %weights, i64 {number}
  %weight{number} = load <1 x float>, ptr %weight{number}.at, align 4
  %weights{number} = shufflevector <1 x float> %weight{number}, <1 x float> poison, {_WORDS} zeroinitializer"""
        change = f"%input{x}"
        if y is not None:
            change = f"%change{number}"
            body += f"\n  {change} = fsub {_FLOATS} %input{x}, %input{y}"
        body += f"\n  %term{number} = fmul {_FLOATS} %weights{number}, {change}"
        if total:
            body += f"\n  %total{number} = fadd {_FLOATS} {total}, %term{number}"
        total = f"%total{number}" if total else f"%term{number}"
    if total:
        body += f"\n  %result = fadd {_FLOATS} %input0, {total}"
    body += _stored("%result" if total else "%input0", dtypes[-1], f"%at{len(dtypes) - 1}")
    return f"""
define void @{name}(i64 %steps, ptr %weights, ptr %addresses) {{
entry:{before}
  br label %loop
loop:
  %step = phi i64 [0, %entry], [%next, %loop]{body}
  %next = add i64 %step, 1
  %finished = icmp eq i64 %next, %steps
  br i1 %finished, label %done, label %loop
done:
  ret void
}}"""


def _widened(number: int, dtype: DType) -> str:
    """Returns the LLVM IR that loads an input as fp32. A bf16 value is put behind 16 zero bits, in little-endian."""
    if dtype == F32:
        return f"\n  %input{number} = load {_FLOATS}, ptr %at{number}, align 1"
    order = ", ".join(f"i32 {_STEP + lane}, i32 {lane}" for lane in range(_STEP))
    return f"""
  %halves{number} = load {_HALVES}, ptr %at{number}, align 1
  %pairs{number} = shufflevector {_HALVES} %halves{number}, {_HALVES} zeroinitializer, <{2 * _STEP} x i32> <{order}>
  %input{number} = bitcast <{2 * _STEP} x i16> %pairs{number} to {_FLOATS}"""


def _stored(result: str, dtype: DType, place: str) -> str:
    """Returns the LLVM IR that stores fp32 values as `dtype`.

    For bf16, the upper half of a value goes up by one if the lower half is past the middle. At the middle, only an odd
    upper half goes up.
    """
    if dtype == F32:
        return f"\n  store {_FLOATS} {result}, ptr {place}, align 1"
    return f"""
  %words = bitcast {_FLOATS} {result} to {_WORDS}
  %upper = lshr {_WORDS} %words, splat (i32 16)
  %lower = and {_WORDS} %words, splat (i32 {0xFFFF})
  %parity = and {_WORDS} %upper, splat (i32 1)
  %tipped = or {_WORDS} %lower, %parity
  %goes.up = icmp sgt {_WORDS} %tipped, splat (i32 {0x8000})
  %carry = zext <{_STEP} x i1> %goes.up to {_WORDS}
  %nearest = add {_WORDS} %upper, %carry
  %halves = trunc {_WORDS} %nearest to {_HALVES}
  store {_HALVES} %halves, ptr {place}, align 1"""
