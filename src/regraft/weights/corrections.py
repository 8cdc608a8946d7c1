"""A file of corrections: for each block of values, what turns a prediction of them into the true ones, bit for bit.

It starts with a table that gives each block's place, and the hash of its true values. A block is one zstd frame: a bit
for each value, set where the prediction is wrong; then, for those values alone, the difference of the raw words,
zigzagged and split into byte planes.
"""

import math
import os
import struct
import threading
from typing import Any

import numpy as np
import xxhash
import zstandard

from regraft.weights.blocks import BLOCK_BYTES
from regraft.weights.tensors import SourceFile

_ENTRY = struct.Struct("<QQ16s")
# There is next to nothing to match, so the search for matches is kept as short as zstd allows.
_ENTROPY_ONLY = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6, window_log=10)


class CorrectionWriter:
    """Threads add blocks in any order. With no `descriptor`, it only counts the bytes."""

    def __init__(self, descriptor: int | None, blocks: int) -> None:
        self.size = blocks * _ENTRY.size
        self._descriptor, self._placing, self._local = descriptor, threading.Lock(), threading.local()

    def add(self, number: int, word_size: int, true: memoryview, predicted: memoryview) -> None:
        if not hasattr(self._local, "compressor"):
            self._local.compressor = zstandard.ZstdCompressor(compression_params=_ENTROPY_ONLY)
        ours, theirs = _words(true, word_size), _words(predicted, word_size)
        is_wrong = ours != theirs
        differences = np.subtract(ours, theirs, out=theirs).take(np.flatnonzero(is_wrong))
        zigzagged = (differences << 1) ^ (differences >> 8 * word_size - 1)
        parts = [np.packbits(is_wrong), *zigzagged.view(np.uint8).reshape(-1, word_size).T]
        stream, pieces = self._local.compressor.compressobj(sum(map(len, parts))), list[bytes]()
        for part in parts:  # A zstd block for each, so that each gets a code of its own.
            pieces += stream.compress(part.tobytes()), stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
        frame = b"".join([*pieces, stream.flush()])
        with self._placing:
            offset, self.size = self.size, self.size + len(frame)
        self._write(offset, frame)
        self._write(number * _ENTRY.size, _ENTRY.pack(offset, len(frame), xxhash.xxh3_128_digest(true)))

    def _write(self, offset: int, content: bytes) -> None:
        while content and self._descriptor is not None:
            done = os.pwritev(self._descriptor, [content], offset)
            offset, content = offset + done, content[done:]


class CorrectionReader:
    def __init__(self, file: SourceFile) -> None:
        self._file, self._local = file, threading.local()

    def correct(self, number: int, word_size: int, block: memoryview) -> bool:
        """Turn the prediction in `block` into the true values. False if the result does not have their hash."""
        if not hasattr(self._local, "decompressor"):
            self._local.decompressor = zstandard.ZstdDecompressor()
        offset, size, digest = _ENTRY.unpack(self._file.read(number * _ENTRY.size, _ENTRY.size))
        if offset + size > self._file.size or size > 2 * BLOCK_BYTES:
            return False
        frame, words = self._file.read(offset, size), _words(block, word_size)
        try:
            if zstandard.frame_content_size(frame) > 2 * BLOCK_BYTES:
                return False
            content = np.frombuffer(self._local.decompressor.decompress(frame), np.uint8)
            bitmap_size = math.ceil(len(words) / 8)
            places = np.flatnonzero(np.unpackbits(content[:bitmap_size], count=len(words)).view(bool))
            zigzagged = np.zeros(len(places), f"<u{word_size}")
            for plane in content[bitmap_size:].reshape(word_size, len(places))[::-1]:
                zigzagged <<= 8
                zigzagged |= plane
        except (zstandard.ZstdError, ValueError):
            return False
        words[places] += ((zigzagged >> 1) ^ -(zigzagged & 1)).view(words.dtype)
        return bool(xxhash.xxh3_128_digest(block) == digest)


def _words(buffer: memoryview, size: int) -> Any:
    return np.frombuffer(buffer, f"<i{size}")
