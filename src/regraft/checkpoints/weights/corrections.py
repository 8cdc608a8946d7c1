"""Reads and writes an undo record's file of corrections.

To rebuild a deleted checkpoint, regraft predicts each block of its values from its graft. The corrections turn that
prediction into the true values.

The file starts with a table that gives each block's place, and the hash of its true values. A block is one zstd frame.
The frame starts with a bit for each value, which is set where the prediction is wrong. Then come the differences of the
raw words for those values alone, zigzag-encoded and split into byte planes. Most predictions are right, so zstd has to
compress only a seventh of the bytes.
"""

import ctypes
import os
import struct
import threading
from collections.abc import Callable

import xxhash
import zstandard

from regraft.checkpoints.weights.blocks import BLOCK_BYTES
from regraft.checkpoints.weights.compute import scratch
from regraft.checkpoints.weights.direct import start_writing
from regraft.checkpoints.weights.jit import address, shared_jit
from regraft.checkpoints.weights.tensors import SourceFile

_ENTRY = struct.Struct("<QQ16s")
_GROUP = 64  # The number of values whose bits make one word of the bitmap.
_MOST_BYTES = 2 * BLOCK_BYTES  # The limit on a frame, both compressed and not.
_STRETCH_BYTES = 16 << 20  # The disk is started on the file in stretches of this size.
# The differences are noise with a skewed distribution, so nearly all of the gain is from zstd's entropy code. Looking
# only for long and recent repeats therefore loses little, and is faster than level 1's own search.
_COMPRESSION = zstandard.ZstdCompressionParameters(compression_level=1, hash_log=6, min_match=7, window_log=21)
# The compiled functions take the number of groups, a plane's length, and pointers to the values, their prediction, the
# bitmap and the planes. They return how many values differ.
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, *[ctypes.c_void_p] * 4)


class CorrectionWriter:
    """Writes an undo record's corrections: how a checkpoint's true values differ from those predicted from its graft.

    Threads may add blocks in any order. With no `descriptor`, nothing is written, and the bytes are only counted.
    """

    def __init__(self, descriptor: int | None, blocks: int) -> None:
        self.size = blocks * _ENTRY.size
        self._descriptor, self._jit = descriptor, shared_jit()
        self._placing, self._local = threading.Lock(), threading.local()

    def add(self, number: int, word_size: int, true: memoryview, predicted: memoryview) -> None:
        local = self._local
        if not hasattr(local, "compressor"):
            local.compressor = zstandard.ZstdCompressor(compression_params=_COMPRESSION)
            local.bitmap, local.planes = scratch(BLOCK_BYTES // 8), scratch(BLOCK_BYTES)
        buffers = (_padded(true, word_size), _padded(predicted, word_size), local.bitmap, local.planes)
        count = len(buffers[0]) // word_size
        wrong = self._jit.function(_gathering, word_size, _SIGNATURE)(count // _GROUP, count, *map(address, buffers))
        parts = [local.bitmap[: count // 8], *(local.planes[plane * count :][:wrong] for plane in range(word_size))]
        stream, pieces = local.compressor.compressobj(sum(map(len, parts))), list[bytes]()
        for part in parts:  # Each part gets a zstd block of its own, and so its own entropy code.
            pieces += stream.compress(part), stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
        frame = b"".join([*pieces, stream.flush()])
        with self._placing:
            offset, self.size = self.size, self.size + len(frame)
        self._write(offset, frame)
        self._write(number * _ENTRY.size, _ENTRY.pack(offset, len(frame), xxhash.xxh3_128_digest(true)))
        # Other threads may still be writing into the stretch that this frame ends, so the disk gets the previous one.
        stretch, within = divmod(offset, _STRETCH_BYTES)
        if self._descriptor is not None and stretch and within + len(frame) >= _STRETCH_BYTES:
            start_writing(self._descriptor, (stretch - 1) * _STRETCH_BYTES, _STRETCH_BYTES)

    def _write(self, offset: int, content: bytes) -> None:
        while content and self._descriptor is not None:
            done = os.pwritev(self._descriptor, [content], offset)
            offset, content = offset + done, content[done:]


class CorrectionReader:
    def __init__(self, file: SourceFile) -> None:
        self._file, self._jit, self._local = file, shared_jit(), threading.local()

    def correct(self, number: int, word_size: int, block: memoryview) -> bool:
        """Applies the stored corrections to block `number`, turning the prediction in `block` into the true values.

        Returns False if the result does not have the hash that was stored for the checkpoint's values.
        """
        if not hasattr(self._local, "decompressor"):
            self._local.decompressor, self._local.frame = zstandard.ZstdDecompressor(), scratch(_MOST_BYTES)
        offset, size, digest = _ENTRY.unpack(self._file.read(number * _ENTRY.size, _ENTRY.size))
        if offset + size > self._file.size or size > _MOST_BYTES:
            return False
        frame, values = self._local.frame[:size], _padded(block, word_size)
        self._file.read_into(offset, frame)
        try:
            if zstandard.frame_content_size(frame) > _MOST_BYTES:
                return False
            content = self._local.decompressor.decompress(frame)
        except zstandard.ZstdError:
            return False
        count = len(values) // word_size
        if (wrong := (len(content) - count // 8) // word_size) < 0:
            return False
        scatter, bitmap = self._jit.function(_scattering, word_size, _SIGNATURE), address(content)
        scatter(count // _GROUP, wrong, address(values), None, bitmap, bitmap + count // 8)
        if values is not block:
            block[:] = values[: len(block)]
        return bool(xxhash.xxh3_128_digest(block) == digest)


def _padded(block: memoryview, word_size: int) -> memoryview:
    """Returns `block` padded with zeros to a multiple of 64 values. Only the last block of a stream needs that."""
    missing = -len(block) % (_GROUP * word_size)
    return memoryview(bytearray(block) + bytes(missing)) if missing else block


def _gathering(name: str, word_size: int) -> str:
    """Returns the LLVM IR of a function that compares a block's true values with their prediction.

    The function writes a bitmap that marks the values which differ, and the difference for each of those values.
    """
    word = f"i{8 * word_size}"
    group = f"<{_GROUP} x {word}>"
    find = f"""
  %true.group = getelementptr {word}, ptr %values, i64 %first
  %guess.group = getelementptr {word}, ptr %predicted, i64 %first
  %trues = load {group}, ptr %true.group, align 1
  %guesses = load {group}, ptr %guess.group, align 1
  %differs = icmp ne {group} %trues, %guesses
  %mask = bitcast <{_GROUP} x i1> %differs to i64
  store i64 %mask, ptr %mask.at, align 1"""

    def take(tag: str, lanes: int) -> str:
        words, octets = f"<{lanes} x {word}>", f"<{lanes} x i8>"
        code = f"""
  %{tag}.guess.at = getelementptr {word}, ptr %predicted, i64 %{tag}.index
  %{tag}.guess = load {words}, ptr %{tag}.guess.at, align 1
  %{tag}.difference = sub {words} %{tag}.value, %{tag}.guess
  %{tag}.doubled = shl {words} %{tag}.difference, splat ({word} 1)
  %{tag}.sign = ashr {words} %{tag}.difference, splat ({word} {8 * word_size - 1})
  %{tag}.zigzag = xor {words} %{tag}.doubled, %{tag}.sign"""
        for plane in range(word_size):
            code += f"""{_place_in(tag, plane)}
  %{tag}.shifted{plane} = lshr {words} %{tag}.zigzag, splat ({word} {8 * plane})
  %{tag}.byte{plane} = {"bitcast" if word_size == 1 else "trunc"} {words} %{tag}.shifted{plane} to {octets}
  store {octets} %{tag}.byte{plane}, ptr %{tag}.byte{plane}.at, align 1"""
        return code

    return _over_set_bits(name, word, find, take)


def _scattering(name: str, word_size: int) -> str:
    """Returns the LLVM IR of a function that adds the stored differences to the values that were predicted wrongly."""
    word = f"i{8 * word_size}"

    def take(tag: str, lanes: int) -> str:
        words, octets = f"<{lanes} x {word}>", f"<{lanes} x i8>"
        code, zigzag = "", "zeroinitializer"
        for plane in range(word_size):
            code += f"""{_place_in(tag, plane)}
  %{tag}.byte{plane} = load {octets}, ptr %{tag}.byte{plane}.at, align 1
  %{tag}.word{plane} = {"bitcast" if word_size == 1 else "zext"} {octets} %{tag}.byte{plane} to {words}
  %{tag}.shifted{plane} = shl {words} %{tag}.word{plane}, splat ({word} {8 * plane})
  %{tag}.sum{plane} = or {words} {zigzag}, %{tag}.shifted{plane}"""
            zigzag = f"%{tag}.sum{plane}"
        return f"""{code}
  %{tag}.halved = lshr {words} {zigzag}, splat ({word} 1)
  %{tag}.odd = and {words} {zigzag}, splat ({word} 1)
  %{tag}.sign = sub {words} zeroinitializer, %{tag}.odd
  %{tag}.difference = xor {words} %{tag}.halved, %{tag}.sign
  %{tag}.true = add {words} %{tag}.value, %{tag}.difference
  store {words} %{tag}.true, ptr %{tag}.value.at, align 1"""

    return _over_set_bits(name, word, "\n  %mask = load i64, ptr %mask.at, align 1", take)


def _place_in(tag: str, plane: int) -> str:
    return f"""
  %{tag}.start{plane} = mul i64 %length, {plane}
  %{tag}.place{plane} = add i64 %{tag}.start{plane}, %{tag}.taken
  %{tag}.byte{plane}.at = getelementptr i8, ptr %planes, i64 %{tag}.place{plane}"""


def _over_set_bits(name: str, word: str, find_mask: str, take_values: Callable[[str, int], str]) -> str:
    """Returns the LLVM IR of a function that visits each value that a bitmap marks as mispredicted.

    `take_values` is given a prefix for its names and a number of adjacent values, and returns the IR that handles them.
    A group in which every value is marked, as is usual for fp32 weights, is handled at once. Other groups are handled
    value by value. The loop stops at the end of the buffer of differences, even if the bitmap is damaged.
    """
    return f"""
declare i64 @llvm.cttz.i64(i64, i1)
define i64 @{name}(i64 %groups, i64 %length, ptr %values, ptr %predicted, ptr %bitmap, ptr %planes) {{
entry:
  br label %test.group
test.group:
  %group = phi i64 [0, %entry], [%next.group, %test.bit], [%next.group, %take.all]
  %all.taken = phi i64 [0, %entry], [%one.taken, %test.bit], [%after.all, %take.all]
  %more.groups = icmp ult i64 %group, %groups
  br i1 %more.groups, label %find, label %done
find:
  %next.group = add i64 %group, 1
  %first = mul i64 %group, {_GROUP}
  %mask.at = getelementptr i64, ptr %bitmap, i64 %group{find_mask}
  %after.all = add i64 %all.taken, {_GROUP}
  %is.full = icmp eq i64 %mask, -1
  %all.fit = icmp ule i64 %after.all, %length
  %at.once = and i1 %is.full, %all.fit
  br i1 %at.once, label %take.all, label %test.bit
take.all:
  %all.index = add i64 %first, 0
  %all.value.at = getelementptr {word}, ptr %values, i64 %all.index
  %all.value = load <{_GROUP} x {word}>, ptr %all.value.at, align 1{take_values("all", _GROUP)}
  br label %test.group
test.bit:
  %bits = phi i64 [%mask, %find], [%other.bits, %take.one]
  %one.taken = phi i64 [%all.taken, %find], [%after.one, %take.one]
  %has.bit = icmp ne i64 %bits, 0
  %has.room = icmp ult i64 %one.taken, %length
  %more.bits = and i1 %has.bit, %has.room
  br i1 %more.bits, label %take.one, label %test.group
take.one:
  %bit = call i64 @llvm.cttz.i64(i64 %bits, i1 true)
  %one.index = add i64 %first, %bit
  %one.value.at = getelementptr {word}, ptr %values, i64 %one.index
  %one.value = load <1 x {word}>, ptr %one.value.at, align 1{take_values("one", 1)}
  %below = sub i64 %bits, 1
  %other.bits = and i64 %bits, %below
  %after.one = add i64 %one.taken, 1
  br label %test.bit
done:
  ret i64 %all.taken
}}"""
