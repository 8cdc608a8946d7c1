import os
import random
import struct

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from regraft.checkpoints.weights.corrections import CorrectionReader, CorrectionWriter
from regraft.checkpoints.weights.tensors import SourceFile


@given(st.sampled_from([1, 2, 4, 8]), st.integers(1, 3000), st.sampled_from([0, 0.05, 1]), st.integers(0, 99))
def test_any_prediction_is_corrected_and_no_other_passes_the_hash(tmp_path_factory, size, count, wrong, seed):
    chance, path = random.Random(seed), tmp_path_factory.mktemp("corrections") / "file"
    true = bytearray(chance.randbytes(size * count))
    predicted = bytearray(chance.randrange(256) if chance.random() < wrong else byte for byte in true)
    with path.open("wb") as file:
        writer = CorrectionWriter(file.fileno(), 1)
        writer.add(0, size, memoryview(true), memoryview(predicted.copy()))
    assert writer.size == os.path.getsize(path)
    reader, other = CorrectionReader(SourceFile(path)), predicted.copy()
    assert reader.correct(0, size, memoryview(predicted))
    assert predicted == true
    other[chance.randrange(len(other))] ^= 1
    assert not reader.correct(0, size, memoryview(other))


@pytest.mark.parametrize("size", [1, 2, 4, 8])
def test_a_frame_holds_what_the_format_says_where_all_some_and_no_values_are_wrong(tmp_path, size):
    chance, bits = random.Random(size), 8 * size
    shares = [1, 0.2, 1, 1, 0, 0.98, 1]
    differences = [
        chance.choice([1, -1, -(1 << bits - 1), chance.randrange(1, 1 << bits - 1)]) if chance.random() < share else 0
        for share in shares
        for _ in range(64)
    ]
    guesses = [chance.getrandbits(bits) for _ in differences]
    trues = [(guess + difference) % (1 << bits) for guess, difference in zip(guesses, differences, strict=True)]
    true, predicted = (bytearray().join(word.to_bytes(size, "little") for word in words) for words in (trues, guesses))
    with (tmp_path / "file").open("wb") as file:
        CorrectionWriter(file.fileno(), 1).add(0, size, memoryview(true), memoryview(predicted))
    bitmap = sum(1 << index for index, difference in enumerate(differences) if difference)
    zigzags = [2 * abs(difference) - (difference < 0) for difference in differences if difference]
    planes = bytes(zigzag >> shift & 0xFF for shift in range(0, bits, 8) for zigzag in zigzags)
    frame = (tmp_path / "file").read_bytes()[32:]
    assert zstandard.decompress(frame) == bitmap.to_bytes(8 * len(shares), "little") + planes
    assert CorrectionReader(SourceFile(tmp_path / "file")).correct(0, size, memoryview(predicted))
    assert predicted == true


def test_a_bitmap_that_marks_more_values_than_the_frame_holds_changes_no_further_value(tmp_path):
    frame, block = zstandard.compress(b"\xff" * 16 + b"\x02" * 100), bytearray(128)
    (tmp_path / "file").write_bytes(struct.pack("<QQ16x", 32, len(frame)) + frame)
    assert not CorrectionReader(SourceFile(tmp_path / "file")).correct(0, 1, memoryview(block))
    assert block == b"\x01" * 100 + bytes(28)
