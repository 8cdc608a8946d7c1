import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from regraft.checkpoints.weights.blocks import BLOCK_BYTES
from regraft.checkpoints.weights.compute import CHUNK_VALUES, Computer, choose_kernel
from regraft.checkpoints.weights.dtypes import BY_TORCH_NAME
from regraft.checkpoints.weights.index import open_weights
from regraft.checkpoints.weights.numpy_kernel import NumpyKernel
from regraft.checkpoints.weights.prediction_kernel import PredictionKernel
from regraft.checkpoints.weights.recipe import Formula, OutputTensor, Span, Term
from regraft.checkpoints.weights.writer import write_weights
from regraft.core.errors import InputError

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FUSED = choose_kernel(None)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.fixture(scope="module")
def compute(tmp_path_factory):
    def run(formula, inputs, dtype, scale=1.0, kernel=FUSED):
        source, out = tmp_path_factory.mktemp("in"), tmp_path_factory.mktemp("out")
        save_file({str(index): each.clone() for index, each in enumerate(inputs)}, source / "model.safetensors")
        stored = open_weights(source).tensors
        terms = (Term(scale, 1, 2), Term(0.3, 1), Term(-1.5, 2, 0)) if formula is Formula.BLEND else ()
        tensors = tuple(stored[str(index)] for index in range(len(inputs)))
        span = Span(0, inputs[0].numel(), formula, tensors, scale, terms)
        tensor = OutputTensor("w", BY_TORCH_NAME[str(dtype).removeprefix("torch.")], tuple(inputs[0].shape), (span,))
        write_weights(out, [tensor], {}, lambda: Computer(kernel), lambda _: None)
        return load_file(out / "model.safetensors")["w"]

    return run


def bits(tensor):
    return tensor.view(torch.int32 if tensor.dtype == torch.float32 else torch.int16)


def awkward(count, dtype, seed):
    """Random bit patterns, so every exponent and subnormals too; then some ordinary weights."""
    generator = torch.Generator().manual_seed(seed)
    raw = torch.randint(0, 256, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator).view(dtype)
    ordinary = (0.02 * torch.randn(count, generator=generator)).to(dtype)
    return torch.where((raw.abs() < 10_000) & (torch.rand(count, generator=generator) < 0.7), raw, ordinary)


@pytest.mark.parametrize(("ours", "theirs", "out"), list(itertools.product(DTYPES, repeat=3)))
def test_a_stored_residual_gives_torchs_bits_in_every_dtype(compute, ours, theirs, out):
    checkpoint, residual = awkward(50_001, ours, 1), awkward(50_001, theirs, 2)
    expected = (checkpoint.float() + residual.float()).to(out)
    assert torch.equal(bits(compute(Formula.ADD, [checkpoint, residual], out)), bits(expected))


@pytest.mark.full
@given(
    st.integers(1, 100), st.lists(st.sampled_from(DTYPES), min_size=4, max_size=4), st.floats(-2, 2), st.integers(0, 99)
)
def test_every_formula_agrees_with_torch_at_any_size_and_scale(compute, count, dtypes, scale, seed):
    inputs = [awkward(count, dtype, seed + index) for index, dtype in enumerate(dtypes[:3])]
    a, b, c = (each.float() for each in inputs)
    for formula, used, expected in (
        (Formula.COPY, 1, a),
        (Formula.ADD, 2, a + scale * b),
        (Formula.BLEND, 3, a + ((scale * (b - c) + 0.3 * b) + -1.5 * (c - a))),
        (Formula.PAIR, 3, (a - b) + c),
        (Formula.SCALED_PAIR, 3, (a - b) + (scale * c + (1 - scale) * b)),
    ):
        kernels = FUSED, NumpyKernel(), PredictionKernel(), choose_kernel("cpu")
        for kernel in kernels if expected.to(dtypes[3]).isfinite().all() else ():
            actual = compute(formula, inputs[:used], dtypes[3], scale, kernel)
            assert torch.equal(bits(actual), bits(expected.to(dtypes[3]))), formula


@pytest.mark.parametrize("kernel", [FUSED, NumpyKernel()])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_every_tie_rounds_to_even_subnormals_too(compute, dtype, kernel):
    every = torch.arange(-(1 << 15), (1 << 15) - 1, dtype=torch.int16)
    lower, upper = every.view(dtype), (every + 1).view(dtype)
    finite = lower.isfinite() & upper.isfinite()
    lower, half_step = lower[finite], (upper[finite].float() - lower[finite].float()) / 2
    actual = compute(Formula.ADD, [lower, half_step], dtype, kernel=kernel)
    assert torch.equal(bits(actual), bits((lower.float() + half_step).to(dtype)))
    assert not (bits(actual) & 1).any()


def test_the_prediction_rounds_every_bf16_as_torch_does_at_and_beside_each_tie(compute):
    uppers = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32)[:, None] << 16
    values = (uppers | torch.tensor([0, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)).view(torch.float32)
    values = values[~values.isnan()]
    actual = compute(Formula.COPY, [values], torch.bfloat16, kernel=PredictionKernel())
    assert torch.equal(bits(actual), bits(values.bfloat16()))


@pytest.mark.parametrize("count", [15, 16, 5_003])
@pytest.mark.parametrize(("ours", "theirs", "out"), list(itertools.product(DTYPES, repeat=3)))
def test_the_prediction_of_a_blend_gives_torchs_bits_in_every_dtype(compute, ours, theirs, out, count):
    inputs = [awkward(count, dtype, seed) for seed, dtype in enumerate((ours, theirs, ours))]
    a, b, c = (values.float() for values in inputs)
    expected = (a + ((-0.7 * (b - c) + 0.3 * b) + -1.5 * (c - a))).to(out)
    assert torch.equal(bits(compute(Formula.BLEND, inputs, out, -0.7, PredictionKernel())), bits(expected))


@pytest.mark.parametrize("count", [CHUNK_VALUES - 1, CHUNK_VALUES, CHUNK_VALUES + 1, 3 * BLOCK_BYTES + 17])
@pytest.mark.parametrize("device", [None, "cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])])
def test_chunk_edges_leave_no_seam_on_any_back_end(compute, count, device):
    checkpoint, residual = awkward(count, torch.bfloat16, 3), awkward(count, torch.float32, 4)
    actual = compute(Formula.ADD, [checkpoint, residual], torch.bfloat16, 0.8, choose_kernel(device))
    assert torch.equal(bits(actual), bits((checkpoint.float() + 0.8 * residual).bfloat16()))


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("place", [0, 36])
@pytest.mark.parametrize(
    ("ours", "theirs", "out", "cause"),
    [
        (float("nan"), 0, torch.bfloat16, "holds NaN"),
        (0, -float("inf"), torch.float32, "holds NaN"),
        (3e38, 3e38, torch.float32, "overflows"),
        (65504, 16, torch.float16, "overflows"),
        (3.4e38, 0, torch.bfloat16, "overflows"),
    ],
)
def test_a_value_that_is_not_finite_fails_and_names_the_tensor(compute, device, place, ours, theirs, out, cause):
    inputs = torch.zeros(2, 37)
    inputs[:, place] = torch.tensor([ours, theirs])
    with pytest.raises(InputError, match=f"w {cause}"):
        compute(Formula.ADD, list(inputs), out, kernel=choose_kernel(device))
