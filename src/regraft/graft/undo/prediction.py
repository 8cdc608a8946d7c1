"""Predicts each of a checkpoint's values from its graft, so that the undo record need store only the errors.

The prediction is G − s·R, where G is the graft, s the scale, and R a stored residual or the instruct model minus the
base. For a blend, it is G plus terms that take the blend apart again.

The undo record lists, by tensor name and offset, where each prediction reads its values. So reading the record needs
neither the graft's plan nor transformers.
"""

import io
import json
import math
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import groupby, starmap
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import zstandard

from regraft.checkpoints.weights.compute import CHUNK_VALUES, Computer
from regraft.checkpoints.weights.dtypes import BF16, BY_NAME, F32, SAVE_DTYPES, DType
from regraft.checkpoints.weights.fusing import fused
from regraft.checkpoints.weights.recipe import Formula, Kernel, OutputTensor, Span, blended, verbatim
from regraft.checkpoints.weights.samples import look_alike
from regraft.checkpoints.weights.tensors import Shape, Tensor, Tensors
from regraft.checkpoints.weights.views import Zeros, part_of, place_in
from regraft.checkpoints.weights.writer import filler
from regraft.graft.blend import as_change, undone
from regraft.graft.plan import Plan

# A tensor's name and a flat index in that tensor. None stands for the name of the checkpoint's own tensor.
Place = tuple[str | None, int]
InputPlace = tuple[str, str | None, int]  # An input's role, then a Place in that input. The graft's role is `graft`.
Shared = TypeVar("Shared")
Filler = Callable[[Computer, int, memoryview], None]


class Piece(NamedTuple):
    """How to predict `count` values of a checkpoint's tensor, from `start` on, from the graft and the residual.

    A value that no `Piece` covers is predicted as zero.
    """

    start: int
    count: int  # type: ignore[assignment]
    scale: float
    graft: Place
    operands: tuple[Place, ...]  # Empty, or the residual's place, or the instruct model's and the base's.
    # A blend has these in place of `scale` and `operands`.
    terms: tuple[tuple[float, InputPlace, InputPlace | None], ...] = ()


class Described(NamedTuple):
    """An undo record's entry for one tensor of a checkpoint: its name, rebuilt dtype, shape, and how to predict it."""

    name: str
    dtype: DType
    shape: Shape
    pieces: Sequence[Piece]


def computer(kernel: Kernel) -> Computer:
    """Returns a `Computer` for predicting a checkpoint's values from its graft, which does not refuse NaN or infinity.

    A prediction that overflows does no harm, because the undo record's corrections mend it.
    """
    return Computer(kernel, refuse_non_finite=False, chunk_values=CHUNK_VALUES // 2)


def roles_in(plan: Plan) -> tuple[str, ...]:
    """Returns the roles of the inputs that a graft's residual was read from, in the order of `Piece.operands`."""
    return tuple(role for role in _main_roles(plan.sources) if role in plan.lineup.opened)


def _main_roles(roles: Collection[str]) -> tuple[str, ...]:
    return ("residual",) if "residual" in roles else ("instruct", "base")


def describe(plan: Plan, rounded: Collection[str]) -> list[Described]:
    """Returns how to predict each of a checkpoint's tensors from the graft that `plan` makes, for the undo record.

    The tensors named in `rounded` are rebuilt as bf16. The widest dtype comes first, which is the order of the undo
    record's blocks.
    """
    own, pieces = plan.lineup.weights.tensors, _pieces(plan)
    described = []
    for name, tensor in own.items():
        dtype, found = BF16 if name in rounded else tensor.dtype, pieces.get(name, ())
        if dtype not in SAVE_DTYPES.values():
            found = ()
        elif not found and plan.report.tied and len(tensor.shape) == 2:  # The graft stores a tied head once.
            duplicates = (same for same in pieces if look_alike(own[same], tensor))
            found = next((tuple(_with_name(same, piece) for piece in pieces[same]) for same in duplicates), ())
        described.append(
            Described(name, dtype, tensor.shape, _interned(tuple(sorted(found, key=lambda piece: piece.start))))
        )
    return sorted(described, key=lambda tensor: -tensor.dtype.size)


def _with_name(name: str, piece: Piece) -> Piece:
    """Returns `piece`, which predicts a part of the tensor `name`, with each implicit reference to `name` written out.

    A tensor that is tied to `name` can then be predicted by the same `Piece`.
    """
    graft, *operands = ((other or name, offset) for other, offset in (piece.graft, *piece.operands))
    return piece._replace(graft=graft, operands=tuple(operands), terms=_renamed(piece.terms, None, name))


def _renamed(terms: Iterable[Any], old: str | None, new: str | None) -> tuple[Any, ...]:
    def renamed(place: InputPlace | None) -> InputPlace | None:
        return place and (place[0], new if place[1] == old else place[1], place[2])

    return tuple((weight, renamed(x), renamed(y)) for weight, x, y in terms)


@lru_cache(maxsize=1024)
def _interned(value: Shared) -> Shared:
    """Returns the first object seen that equals `value`, so that equal values share their memory.

    The tensors of thousands of experts have the same few shapes, and are predicted in the same few ways.
    """
    return value


def _pieces(plan: Plan) -> dict[str, tuple[Piece, ...]]:
    """Returns how to predict each range of each checkpoint tensor from the graft, by the tensor's stored name."""
    lineup, roles = plan.lineup, roles_in(plan)
    own = {tensor: name for name, tensor in lineup.weights.tensors.items()}
    names = {role: {tensor: name for name, tensor in lineup.opened[role].items()} for role in lineup.opened}
    homes = ChainMap(*names.values())

    def operands_at(name: str, span: Span) -> tuple[Place, ...]:
        """Returns the tensor name and the offset at which a range of the graft lies in each of the residual's inputs.

        Returns () if one of those inputs does not store the range contiguously.
        """
        places = []
        for role in roles:
            operand = lineup.operands[role].get(name)
            if operand is None or operand.count < span.stop or not operand.dtype.floating:
                return ()
            if (found := place_in(operand, names[role])) is None:
                return ()
            places.append((names[role][found[0]], found[1] + span.start))
        return tuple(places)

    def terms_at(name: str, span: Span, ours: Tensor) -> Iterator[tuple[float, InputPlace | None, InputPlace | None]]:
        def place(tensor: Tensor | None) -> InputPlace | None:
            if tensor is ours:
                return "graft", name, span.start
            if tensor is None or (found := place_in(tensor, homes)) is None:
                return None
            return next(role for role in names if found[0] in names[role]), homes[found[0]], found[1] + span.start

        for weight, x, y in undone(span, ours):
            if place(x) and (y is None or place(y)):
                yield weight, place(x), place(y)

    pieces: dict[str, tuple[Piece, ...]] = {}
    for output in plan.tensors:
        ours = lineup.target.get(output.name)
        if ours is None or not output.dtype.floating or (found := place_in(ours, own)) is None:
            continue
        for span in output.spans:
            span = span._replace(stop=min(span.stop, ours.count))
            is_copy = span.formula is Formula.COPY
            # Where the graft has the instruct model's values, taking all of the residual off gives the base's.
            scale = (0.0 if span.inputs[0] is ours else 1.0) if is_copy else 0.0 if span.terms else span.scale
            if span.start < span.stop:
                name = own[found[0]]
                places = [(output.name, span.start), *(operands_at(output.name, span) if scale else ())]
                graft, *operands = ((None if other == name else other, offset) for other, offset in places)
                terms = _renamed(terms_at(output.name, span, ours), name, None) if span.terms else ()
                piece = Piece(found[1] + span.start, span.stop - span.start, scale, graft, tuple(operands), terms)
                pieces[name] = _interned((*pieces.get(name, ()), piece))
    return pieces


def by_word_size(described: Sequence[Described]) -> Iterator[tuple[int, list[Described]]]:
    """Groups a checkpoint's tensors by the number of bytes in one value, and yields that number with each group.

    An undo record treats each group's values as one stream of bytes, which it cuts into blocks.
    """
    return ((size, list(group)) for size, group in groupby(described, lambda tensor: tensor.dtype.size))


def predictor(group: Sequence[Described], graft: Tensors, operands: Mapping[str, Tensors]) -> Filler:
    """Returns a function that predicts any block of a group of checkpoint tensors, from the graft and the residual.

    Raises LookupError or ValueError if an input tensor is missing or too small.
    """
    return filler(b"", list(fused(part for tensor in group for part in _predicted(tensor, graft, operands))))


def truth(group: Sequence[Described], own: Tensors) -> Filler:
    """Returns a function that reads any block of a group of the checkpoint's tensors, in the undo record's dtypes."""
    outputs = (
        verbatim(wanted.name, tensor)
        if (tensor := own[wanted.name]).dtype != F32 or wanted.dtype == F32
        else OutputTensor(wanted.name, wanted.dtype, wanted.shape, (Span(0, tensor.count, Formula.COPY, (tensor,)),))
        for wanted in group
    )
    return filler(b"", list(fused(outputs)))


def _predicted(tensor: Described, graft: Tensors, operands: Mapping[str, Tensors]) -> Iterator[OutputTensor]:
    def zeros(count: int) -> OutputTensor:
        return verbatim(tensor.name, Zeros(tensor.dtype, (count,), Path()))

    reached = 0
    for piece in tensor.pieces:
        if piece.start > reached:
            yield zeros(piece.start - reached)
        span = _undoing(tensor.name, piece, graft, operands)
        yield OutputTensor(tensor.name, tensor.dtype, (piece.count,), (span,))
        reached = piece.start + piece.count
    if rest := math.prod(tensor.shape) - reached:
        yield zeros(rest)


def _undoing(name: str, piece: Piece, graft: Tensors, operands: Mapping[str, Tensors]) -> Span:
    """Returns the `Span` that predicts one range of a checkpoint's tensor, by taking the residual off the graft.

    A base and an instruct model give the same bits as the fp32 residual that was extracted from them, so either can be
    used.
    """

    def stretch(tensors: Tensors, place: Place) -> Tensor:
        tensor = tensors[place[0] or name]
        if not tensor.dtype.floating:
            raise ValueError(f"{name} holds integers")
        return tensor if (place[1], piece.count) == (0, tensor.count) else part_of(tensor, place[1], (piece.count,))

    origin, roles = stretch(graft, piece.graft), _main_roles(operands) if piece.operands else ()
    main = [stretch(operands[role], piece.operands[-index]) for index, role in enumerate(roles)]
    changes = [as_change(-piece.scale, main[::-1])] if main else []
    places = {place for _, *pair in piece.terms for place in pair if place}
    read = {place: origin if place[0] == "graft" else stretch(operands[place[0]], place[1:]) for place in places}
    changes += [(weight, read[x], y and read[y]) for weight, x, y in piece.terms]
    return blended(0, piece.count, origin, changes)


def stream_bytes(group: Sequence[Described]) -> int:
    return sum(math.prod(tensor.shape) * tensor.dtype.size for tensor in group)


def described_to_bytes(described: Sequence[Described]) -> bytes:
    """Returns an undo record's tensors.json.zst: compressed JSON, with a line on how to predict each tensor."""
    rows = (
        [
            tensor.name,
            tensor.dtype.name,
            tensor.shape,
            [piece if piece.terms else piece[:-1] for piece in tensor.pieces],
        ]
        for tensor in described
    )
    return zstandard.compress("\n".join(map(json.dumps, rows)).encode())


def described_from_bytes(raw: bytes) -> list[Described]:
    def piece(start: int, count: int, scale: float, graft: list[Any], operands: list[Any], terms: Any = ()) -> Piece:
        blend = tuple((weight, tuple(x), y and tuple(y)) for weight, x, y in terms)
        return Piece(start, count, scale, tuple(graft), tuple(map(tuple, operands)), blend)

    return [
        Described(name, BY_NAME[dtype], _interned(tuple(shape)), _interned(tuple(starmap(piece, pieces))))
        for name, dtype, shape, pieces in map(json.loads, io.BytesIO(zstandard.decompress(raw)))
    ]
