"""The `export` section of a config."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from regraft.core.settings import LocalPath, Settings
from regraft.inference.llama_cpp import LlamaCpp

UNQUANTISED = {"BF16": 16, "F16": 16, "F32": 32}  # The types that need no quantiser, with their bits a value.
_SCALE_BITS = 2  # For each block's scale, and the tensors that a type keeps finer.


def _types(given: Any) -> Any:
    names = given.split(",") if isinstance(given, str) else given
    return list(dict.fromkeys(str(name).strip().upper() for name in names)) if isinstance(names, list) else names


class ExportSettings(Settings):
    llama_cpp: LocalPath | None = None
    """llama.cpp's source folder, which holds `convert_hf_to_gguf.py`. Left out: the variable LLAMA_CPP."""
    programs: LocalPath | None = None
    """The folder of `llama-quantize` and `llama-server`. Left out: `build/bin` in the source, or else PATH."""
    python: str | None = None
    """The interpreter that has the converter's requirements. Left out: this one."""
    quantize: Annotated[list[Annotated[str, Field(pattern=r"^[A-Z][A-Z0-9_]*$")]], BeforeValidator(_types)] = Field(
        ["BF16"], min_length=1
    )
    """A file for each of these types, such as `[Q8_0, Q4_K_M]`."""
    grafts: Literal["all", "best"] = "all"
    """Which of the grafts that pass the gate are exported. With no scores, the newest is the best."""
    gate: bool = True
    """Where grafts are scored, a graft passes the gate only if each of its GGUF files does too."""

    @property
    def installation(self) -> LlamaCpp:
        return LlamaCpp(self.llama_cpp, self.programs)

    @property
    def quantised(self) -> list[str]:
        return [kind for kind in self.quantize if kind not in UNQUANTISED]

    def size(self, values: int) -> int:
        """Estimates the bytes of the GGUF files of a model with this many values."""
        bits = (
            UNQUANTISED.get(kind) or int([*re.findall("[1-8]", kind), 16][0]) + _SCALE_BITS for kind in self.quantize
        )
        return values * sum(bits) // 8

    def peak_size(self, values: int) -> int:
        """Estimates the most disk space that an export needs: the GGUF files, and llama-quantize's 16-bit input."""
        return self.size(values) + (2 * values if self.quantised else 0)
