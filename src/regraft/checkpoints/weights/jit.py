"""Compiles LLVM IR for this CPU, in a few milliseconds. The functions run outside the GIL."""

import ctypes
import threading
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import llvmlite.binding as llvm


class Jit:
    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), jit=True
        )
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._compiled: dict[Hashable, Callable[..., int]] = {}
        self._compiling = threading.Lock()

    def function(self, write: Callable[[str, Any], str], variant: Hashable, signature: Any) -> Callable[..., int]:
        """Returns a function that is compiled from LLVM IR, and compiles it on first use.

        `write` is given a function name and `variant`, and returns the IR that defines a function of that name.
        `variant` holds whatever the IR depends on, such as dtypes, and each distinct value is compiled once.
        """
        if (key := (write, variant)) not in self._compiled:
            with self._compiling:
                if key not in self._compiled:
                    name = f"function{len(self._compiled)}"
                    self._engine.add_module(llvm.parse_assembly(write(name, variant)))
                    self._engine.finalize_object()
                    self._compiled[key] = signature(self._engine.get_function_address(name))
        return self._compiled[key]


@cache
def shared_jit() -> Jit:
    """Returns the one LLVM compiler that this whole process shares, so that no function is compiled twice."""
    return Jit()


def address(buffer: memoryview | bytes) -> int:
    if isinstance(buffer, bytes):  # `from_buffer` takes only buffers that can be written to.
        return ctypes.cast(ctypes.c_char_p(buffer), ctypes.c_void_p).value or 0
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
