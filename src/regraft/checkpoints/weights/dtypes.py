"""The dtypes that a tensor's values can have, under the names that safetensors gives them."""

from typing import Literal, NamedTuple

from regraft.core.errors import UsageError


class DType(NamedTuple):
    name: str
    size: int
    torch_name: str
    floating: bool


BF16 = DType("BF16", 2, "bfloat16", True)
F16 = DType("F16", 2, "float16", True)
F32 = DType("F32", 4, "float32", True)
F64 = DType("F64", 8, "float64", True)
F8_E4M3 = DType("F8_E4M3", 1, "float8_e4m3fn", True)
F8_E5M2 = DType("F8_E5M2", 1, "float8_e5m2", True)
BOOL = DType("BOOL", 1, "bool", False)
_INTEGERS = [
    DType(f"{letter}{bits}", bits // 8, f"{word}{bits}", False)
    for letter, word in (("I", "int"), ("U", "uint"))
    for bits in (8, 16, 32, 64)
]

BY_NAME = {dtype.name: dtype for dtype in (BF16, F16, F32, F64, F8_E4M3, F8_E5M2, BOOL, *_INTEGERS)}
BY_TORCH_NAME = {dtype.torch_name: dtype for dtype in BY_NAME.values()}
SaveDTypeName = Literal["bf16", "fp16", "fp32"]
SAVE_DTYPES = {"bf16": BF16, "fp16": F16, "fp32": F32}


def save_dtype_name(spelling: object) -> str:
    """Returns `bf16`, `fp16` or `fp32`, given that name or torch's name for the dtype, in any letter case."""
    wanted = str(spelling).strip().lower().removeprefix("torch.")
    for name, dtype in SAVE_DTYPES.items():
        if wanted in (name, dtype.torch_name):
            return name
    raise UsageError(f"{spelling!r} is not a dtype that regraft can save in. Use bf16, fp16 or fp32.")
