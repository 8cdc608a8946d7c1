import os
import random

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
