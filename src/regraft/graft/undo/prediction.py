"""How each of a checkpoint's values is predicted from its graft G: as G − s·R, with R a stored residual or I − B.

The record lists the pieces by name and offset, so reading it needs neither the graft's plan nor transformers.
"""

import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import zstandard

from regraft.graft.matching import Tensors
from regraft.graft.plan import Plan
from regraft.weights.compute import Computer
from regraft.weights.dtypes import BF16, BY_NAME, F32, SAVE_DTYPES, DType
from regraft.weights.fusing import fused
from regraft.weights.recipe import Formula, OutputTensor, Span, verbatim
from regraft.weights.samples import look_alike
from regraft.weights.tensors import Shape, Tensor
from regraft.weights.views import Zeros, part_of, place_in
from regraft.weights.writer import filler

Place = tuple[str, int]  # A tensor's name, and a flat index in it.
Filler = Callable[[Computer, int, memoryview], None]


class Piece(NamedTuple):
    """`count` values of a checkpoint's tensor, from `start` on. A value in no piece is predicted as zero."""

    start: int
    count: int  # type: ignore[assignment]
    scale: float
    graft: Place
    donors: tuple[Place, ...]  # None of them, the residual, or the instruct model and the base.


class Described(NamedTuple):
    """One of the checkpoint's tensors, under its own name, in the dtype that it comes back in."""

    name: str
    dtype: DType
    shape: Shape
    pieces: Sequence[Piece]


def roles_in(plan: Plan) -> tuple[str, ...]:
    """In the order of a piece's `donors`."""
    return tuple(plan.lineup.opened)[::-1]


def describe(plan: Plan, rounded: Collection[str]) -> list[Described]:
    """Widest dtype first, which is the order of the record's blocks. `rounded` are the names that come back as bf16."""
    own, pieces = plan.lineup.weights.tensors, _pieces(plan)
    described = []
    for name, tensor in own.items():
        dtype, found = BF16 if name in rounded else tensor.dtype, pieces.get(tensor, [])
        if dtype not in SAVE_DTYPES.values():
            found = []
        elif not found and plan.report.tied and len(tensor.shape) == 2:  # The graft stores a tied head once.
            found = next((each for twin, each in pieces.items() if look_alike(twin, tensor)), [])
        described.append(Described(name, dtype, tensor.shape, sorted(found)))
    return sorted(described, key=lambda each: -each.dtype.size)


def _pieces(plan: Plan) -> dict[Tensor, list[Piece]]:
    lineup, roles = plan.lineup, roles_in(plan)
    own = {*lineup.weights.tensors.values()}
    names = {role: {tensor: name for name, tensor in lineup.opened[role].items()} for role in roles}

    def donors_at(name: str, span: Span) -> tuple[Place, ...]:
        """Nothing where a donor's values do not lie end to end, as when they are transposed."""
        places = []
        for role in roles:
            donor = lineup.donors[role].get(name)
            if donor is None or donor.count < span.stop or not donor.dtype.floating:
                return ()
            if (found := place_in(donor, names[role])) is None:
                return ()
            places.append((names[role][found[0]], found[1] + span.start))
        return tuple(places)

    pieces: dict[Tensor, list[Piece]] = {}
    for output in plan.tensors:
        ours = lineup.target.get(output.name)
        if ours is None or not output.dtype.floating or (found := place_in(ours, own)) is None:
            continue
        for span in output.spans:
            span = span._replace(stop=min(span.stop, ours.count))
            is_copy = span.formula is Formula.COPY
            # Where the graft has the instruct model's values, taking all of the residual off gives the base's.
            scale = (0.0 if span.inputs[0] is ours else 1.0) if is_copy else span.scale
            if span.start < span.stop:
                donors = donors_at(output.name, span) if scale else ()
                piece = Piece(found[1] + span.start, span.stop - span.start, scale, (output.name, span.start), donors)
                pieces.setdefault(found[0], []).append(piece)
    return pieces


def by_word_size(described: Sequence[Described]) -> Iterator[tuple[int, list[Described]]]:
    """The tensors of one width lie end to end, and are cut into blocks as one stream."""
    return ((size, list(group)) for size, group in groupby(described, lambda each: each.dtype.size))


def predictor(group: Sequence[Described], graft: Tensors, donors: Mapping[str, Tensors]) -> Filler:
    """Raises LookupError or ValueError if a tensor that it needs is missing, or too small."""
    return filler(b"", list(fused([part for each in group for part in _predicted(each, graft, donors)])))


def truth(group: Sequence[Described], own: Tensors) -> Filler:
    """The checkpoint's values, as they are to come back."""
    outputs = [
        verbatim(each.name, tensor)
        if (tensor := own[each.name]).dtype != F32 or each.dtype == F32
        else OutputTensor(each.name, each.dtype, each.shape, (Span(0, tensor.count, Formula.COPY, (tensor,)),))
        for each in group
    ]
    return filler(b"", list(fused(outputs)))


def _predicted(tensor: Described, graft: Tensors, donors: Mapping[str, Tensors]) -> Iterator[OutputTensor]:
    def zeros(count: int) -> OutputTensor:
        return verbatim(tensor.name, Zeros(tensor.dtype, (count,), Path()))

    reached = 0
    for piece in tensor.pieces:
        if piece.start > reached:
            yield zeros(piece.start - reached)
        span = undoing(piece, graft, donors)
        yield OutputTensor(tensor.name, tensor.dtype, (piece.count,), (span,))
        reached = piece.start + piece.count
    if rest := math.prod(tensor.shape) - reached:
        yield zeros(rest)


def undoing(piece: Piece, graft: Tensors, donors: Mapping[str, Tensors]) -> Span:
    """A pair and the fp32 residual that was extracted from it give the same bits, so either can stand for the other."""

    def stretch(tensors: Tensors, place: Place) -> Tensor:
        tensor = tensors[place[0]]
        if not tensor.dtype.floating:
            raise ValueError(f"{place[0]} holds integers")
        return tensor if (place[1], piece.count) == (0, tensor.count) else part_of(tensor, place[1], (piece.count,))

    inputs, formula = [stretch(graft, piece.graft)], Formula.COPY
    if piece.donors and "residual" in donors:
        inputs, formula = [*inputs, stretch(donors["residual"], piece.donors[0])], Formula.ADD
    elif piece.donors:
        inputs += stretch(donors["instruct"], piece.donors[0]), stretch(donors["base"], piece.donors[-1])
        formula = Formula.ADD_DIFFERENCE
    return Span(0, piece.count, formula, tuple(inputs), -piece.scale)


def stream_bytes(group: Sequence[Described]) -> int:
    return sum(math.prod(each.shape) * each.dtype.size for each in group)


def described_to_bytes(described: Sequence[Described]) -> bytes:
    rows = ([each.name, each.dtype.name, each.shape, each.pieces] for each in described)
    return zstandard.compress(f"[{','.join(map(json.dumps, rows))}]".encode())


def described_from_bytes(raw: bytes) -> list[Described]:
    return [
        Described(name, BY_NAME[dtype], tuple(shape), [Piece(*each) for each in pieces])
        for name, dtype, shape, pieces in json.loads(zstandard.decompress(raw))
    ]
