import json
import os
from contextlib import suppress

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.torch import save, save_file

from regraft.checkpoints.weights import direct, header
from regraft.checkpoints.weights.index import open_weights
from regraft.checkpoints.weights.pickles import NeedsCodeError
from regraft.core.errors import InputError
from regraft.core.storage import drop_from_cache

TENSORS = {
    "matrix": torch.arange(12.0).reshape(3, 4).bfloat16(),
    "scalar": torch.tensor(1.5),
    "empty": torch.zeros(0, 4),
    "ids": torch.arange(5),
    "mask é": torch.tensor([True, False, True]),
}


def assert_reads_as(folder, tensors):
    found = open_weights(folder).tensors
    assert found.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert found[name].shape == tuple(tensor.shape)
        assert found[name].read(0, tensor.numel()) == bytes(tensor.flatten().contiguous().view(torch.uint8).tolist())


def test_the_librarys_files_open(tmp_path):
    save_file(TENSORS, tmp_path / "model.safetensors")
    assert_reads_as(tmp_path, TENSORS)


def test_files_with_the_same_header_are_each_checked_and_give_their_own_values(tmp_path):
    path = tmp_path / "model.safetensors"
    for tensors in (TENSORS, TENSORS | {"matrix": -TENSORS["matrix"]}):
        save_file(tensors, path)
        assert_reads_as(tmp_path, tensors)
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(InputError, match="truncated"):
        open_weights(tmp_path)


@pytest.mark.parametrize("zipped", [True, False])
def test_torch_files_open_with_their_views(tmp_path, zipped):
    big = torch.randn(300, 400)
    tensors = TENSORS | {"transposed": big.T, "rows": big[5:9], "columns": big[:, 10:390], "same": big}
    torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert_reads_as(tmp_path, tensors)


def test_a_pickle_that_needs_code_is_refused_and_not_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"w": MakesAFolder()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(NeedsCodeError, match=r"pytorch_model.bin.*posix.mkdir"):
        open_weights(tmp_path)
    assert not (tmp_path / "ran").exists()


def with_header(text, data=b""):
    return len(text).to_bytes(8, "little") + text.encode() + data


ENTRY = json.dumps({"dtype": "F32", "shape": [1], "data_offsets": [0, 4]})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "truncated"),
        (save(TENSORS)[:-1], "truncated"),
        (save(TENSORS) + b"x", "too long"),
        (bytes(500), "does not parse"),
        (b"\xff" * 500, "limit"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (with_header(f'{{"a":{ENTRY},"a":{ENTRY}}}', bytes(4)), "named twice"),
        (with_header(f'{{"a":{ENTRY},"b":{ENTRY}}}', bytes(8)), "does not start where"),
        (with_header('{"a":{"dtype":"F32","shape":[2],"data_offsets":[0,4]}}', bytes(4)), "does not fit"),
        (with_header("[" * 100_000), "does not parse"),
    ],
    ids=range(10),
)
def test_a_damaged_file_is_refused_by_name(tmp_path, content, cause):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(InputError, match=f"model.safetensors.*{cause}"):
        open_weights(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@given(edits=st.lists(st.tuples(st.floats(0, 0.999), st.integers(0, 255)), min_size=1, max_size=4))
def test_changed_bytes_give_whole_tensors_or_our_error(tmp_path_factory, name, edits):
    path = tmp_path_factory.mktemp("fuzz") / name
    (save_file if name.endswith("safetensors") else torch.save)(TENSORS, path)
    content = bytearray(path.read_bytes())
    for place, byte in edits:
        content[int(place * len(content))] = byte
    path.write_bytes(content)
    with suppress(InputError):
        for tensor in open_weights(path.parent).tensors.values():
            assert len(tensor.read(0, tensor.count)) == tensor.count * tensor.dtype.size


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**64) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)
SIZE = st.integers(0, 4)
ENTRIES = st.fixed_dictionaries(
    {
        "dtype": st.sampled_from(["U8", "BF16", "F4"]) | JSON,
        "shape": st.lists(SIZE, max_size=2) | JSON,
        "data_offsets": st.lists(SIZE, min_size=2, max_size=2) | JSON,
    }
)


@given(entries=st.dictionaries(st.sampled_from(["a", "b", "__metadata__"]), ENTRIES | JSON, max_size=2), size=SIZE)
@example(entries={"a": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]}}, size=4)
def test_any_header_gives_tensors_that_fill_the_file_or_our_error(tmp_path_factory, entries, size):
    path = tmp_path_factory.mktemp("fuzz") / "model.safetensors"
    path.write_bytes(with_header(json.dumps(entries), bytes(size)))
    with suppress(InputError):
        assert sum(len(each.read(0, each.count)) for each in open_weights(path).tensors.values()) == size


SHARDS = st.sampled_from(["a.safetensors", "../a.safetensors", "/", "", ".", "a\0", "model.safetensors.index.json"])


@given(
    index=st.dictionaries(st.sampled_from([*TENSORS, "x"]), SHARDS | JSON, max_size=3).map(
        lambda each: {"weight_map": each}
    )
    | JSON
)
@example(index={"weight_map": {"ids": "a.safetensors"}})
def test_any_index_gives_the_shards_beside_it_or_our_error(tmp_path_factory, index):
    folder = tmp_path_factory.mktemp("fuzz") / "model"
    folder.mkdir()
    save_file(TENSORS, folder / "a.safetensors")
    save_file({"x": torch.ones(1)}, folder.parent / "a.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with suppress(InputError):
        assert_reads_as(folder, TENSORS)


def test_too_many_tensors_are_refused_before_they_are_parsed_or_opened(tmp_path):
    count = header.MAX_TENSORS + 1
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(range(count), "a")}))
    with pytest.raises(InputError, match=r"index.json.*500,001.*500,000"):
        open_weights(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(with_header('"data_offsets"' * count))
    with pytest.raises(InputError, match=r"model.safetensors.*500,001"):
        open_weights(tmp_path)


def test_a_file_that_is_not_cached_reads_the_same_and_stays_out_of_the_cache(tmp_path):
    path, values = tmp_path / "model.safetensors", torch.randint(0, 256, (8_000_003,), dtype=torch.uint8)
    save_file({"w": values}, path)
    drop_from_cache(path)
    with path.open("rb") as file:
        if direct._cached_share(file.fileno(), len(values)):
            pytest.skip("this file system lives in memory")
        tensor = open_weights(tmp_path, read_once=True).tensors["w"]
        starts = range(0, len(values), 1_000_001)
        read = b"".join(tensor.read(start, min(1_000_001, len(values) - start)) for start in starts)
        assert read == values.numpy().tobytes()
        assert direct._cached_share(file.fileno(), len(values)) < 0.5
