"""Computes any range of the values of a tensor that is being written, such as a graft's, in reused buffers."""

import math
import mmap

from regraft.checkpoints.weights.recipe import Kernel, Observer, OutputTensor, Span
from regraft.checkpoints.weights.samples import values
from regraft.core.errors import InputError

CHUNK_VALUES = 1 << 19  # Smaller chunks fit the CPU's cache better, but lose more time to the GIL than they gain.
# The buffer's bytes for each value of a chunk. Wider inputs are read in shorter chunks, so memory does not grow.
_INPUT_BYTES = 24
# With more bytes of input for each value than this, as a blend has, the CPU's cache does matter, and chunks are halved.
_NARROW_INPUT_BYTES = 8
_ALIGNMENT = 64  # Inputs are padded to a multiple of this many values, so that each starts on a cache line.
# Inputs are read to the middle of a page. A graft's header is a few bytes longer than its inputs', so a block's inputs
# start just before a page of their files. Linux's copy is up to five times slower on AMD CPUs if its destination lies 1
# to 31 bytes further into a page than its source, as the start of a page would.
_MID_PAGE = 2048


class NotFiniteError(InputError):
    """A tensor that a graft is computed from holds NaN or infinity."""


def choose_kernel(device: str | None) -> Kernel:
    """Returns the kernel, which is the function that does a graft's arithmetic on buffers of values.

    It is the one that is compiled with LLVM, unless a torch `device` is named or this CPU has no fp16 instructions.
    Then it is the one that is written in torch.
    """
    if device is None:
        from regraft.checkpoints.weights import kernel

        if kernel.supports_this_cpu():
            return kernel.FusedKernel()
    from regraft.checkpoints.weights.torch_kernel import TorchKernel

    return TorchKernel(device or "cpu")


def scratch(size: int) -> memoryview:
    """Returns a page-aligned buffer that takes memory only where it is used."""
    return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))


class Computer:
    """Computes the values of a tensor that is being written: reads the input tensors, and applies the formula.

    Each thread needs its own Computer, because a Computer holds a buffer for the inputs.
    """

    def __init__(
        self,
        kernel: Kernel,
        observer: Observer | None = None,
        *,
        refuse_non_finite: bool = True,
        chunk_values: int = CHUNK_VALUES,
    ) -> None:
        self._kernel, self._refuse_non_finite = kernel, refuse_non_finite
        self._chunk_values, self._observer = chunk_values, observer
        self._buffer = scratch(_MID_PAGE + _INPUT_BYTES * chunk_values)[_MID_PAGE:]

    def fill(self, tensor: OutputTensor, start: int, out: memoryview) -> None:
        """Fills `out` with the tensor's values from flat index `start` on."""
        size = tensor.dtype.size
        stop = start + len(out) // size
        for span in tensor.spans:
            span_stop, width = min(stop, span.stop), sum([source.dtype.size for source in span.inputs])
            longest = self._chunk_values if width <= _NARROW_INPUT_BYTES else self._chunk_values // 2
            chunk = min(longest, len(self._buffer) // width & -_ALIGNMENT)
            for first in range(max(start, span.start), span_stop, chunk):
                count = min(chunk, span_stop - first)
                self._fill_chunk(tensor, span, first, out[(first - start) * size :][: count * size])

    def _fill_chunk(self, tensor: OutputTensor, span: Span, first: int, out: memoryview) -> None:
        if not tensor.dtype.floating:
            span.inputs[0].read_into(first, out)
            return
        count = len(out) // tensor.dtype.size
        inputs, free, padded = [], self._buffer, count + -count % _ALIGNMENT
        for source in span.inputs:
            inputs.append(free[: count * source.dtype.size])
            source.read_into(first, inputs[-1])
            free = free[padded * source.dtype.size :]
        if self._observer:
            self._observer(tensor, span, first, inputs)
        if not self._kernel(span, inputs, tensor.dtype, out) and self._refuse_non_finite:
            raise _not_finite(tensor, span, first, count)


def _not_finite(tensor: OutputTensor, span: Span, first: int, count: int) -> InputError:
    for source in span.inputs:
        if not all(map(math.isfinite, values(source, first, count))):
            return NotFiniteError(
                f"{source.origin}: {tensor.name} holds NaN or infinity. "
                "The file is corrupt or its training diverged: use another checkpoint or a good copy."
            )
    return InputError(
        f"{span.inputs[0].origin}: {tensor.name} overflows to infinity in {tensor.dtype.torch_name}. "
        "Save in a dtype with more range (bf16 or fp32), or lower the scale."
    )
