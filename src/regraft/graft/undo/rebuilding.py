"""Rebuilds a deleted checkpoint's tensors from its graft and its undo record, as they are read.

Each block is predicted from the graft, corrected, and checked against its stored hash.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice, product
from pathlib import Path

from cachetools import LRUCache, cached

from regraft.checkpoints.weights.blocks import BLOCK_BYTES, THREADS
from regraft.checkpoints.weights.compute import choose_kernel
from regraft.checkpoints.weights.corrections import CorrectionReader
from regraft.checkpoints.weights.index import open_weights
from regraft.checkpoints.weights.tensors import SourceFile, Tensor, Tensors
from regraft.core.errors import DamagedOutputError, InputError, RegraftError
from regraft.core.formatting import few
from regraft.core.storage import read_small_file
from regraft.graft.manifest import MANIFEST, InputRecord, read_manifest
from regraft.graft.options import flag_of
from regraft.graft.sources import Source, open_tensors
from regraft.graft.undo import prediction
from regraft.graft.undo.inputs import InputCopy
from regraft.graft.undo.prediction import Described, Filler
from regraft.graft.undo.record import CORRECTIONS, TENSORS, UndoRecord, check_files, damaged
from regraft.graft.verify import changed_files

Inputs = dict[str, str]  # Each role's folder or hub id.
_MOST_WAYS = 16  # The most combinations of a blend's inputs that are tried.


def inputs_to_try(record: UndoRecord, given: Inputs, copies: list[InputCopy], *, only_given: bool) -> list[Inputs]:
    """Returns the sets of residual, base and instruct model to try for rebuilding a checkpoint, likeliest first.

    Each combination maps a role to a path or a hub id. With `only_given`, an input that the user has named in `given`
    is the only one tried for its role.
    """
    stored = {role: original.pinned for role, original in record.inputs.items()}

    def choices(role: str) -> list[str]:
        if only_given and role in given:
            return [given[role]]
        own = _copies_of(record.inputs[role], copies) if role in stored else []
        return list(dict.fromkeys(filter(None, (*own, given.get(role), stored.get(role)))))

    if record.blend:
        ways = [dict(zip(stored, way, strict=True)) for way in islice(product(*map(choices, stored)), _MOST_WAYS)]
        return ways if only_given or stored in ways else [*ways, stored]
    residuals = [{"residual": residual} for residual in choices("residual")]
    pairs = [{"base": base, "instruct": tuned} for base, tuned in product(choices("base"), choices("instruct"))]
    prefers_pair = "residual" not in given and {"base", "instruct"} <= given.keys()
    if only_given and (prefers_pair or "residual" in given):
        return pairs if prefers_pair else residuals
    return ([*pairs, *residuals] if prefers_pair else [*residuals, *pairs]) if stored else [{}]


def lasting_inputs(record: UndoRecord, copies: list[InputCopy]) -> list[Inputs]:
    """Returns the combinations of inputs for rebuilding a checkpoint that the user cannot change or delete.

    They consist of regraft's own copies in ROOT/undo-inputs, and of hub models at fixed commits.
    """
    choices = (
        _copies_of(original, copies) if original.location[0] == "/" else [original.pinned]
        for original in record.inputs.values()
    )
    return [dict(zip(record.inputs, way, strict=True)) for way in islice(product(*choices), _MOST_WAYS)]


def _copies_of(original: InputRecord, copies: list[InputCopy]) -> list[str]:
    return [copy.location for copy in copies if copy.stands_for(original)]


class Rebuilder:
    """Rebuilds a checkpoint's weights from its graft, its undo record and the residual.

    Each of `candidates` says where the residual, or the base and the instruct model, might be. The one that gives the
    hashes in the undo record is used.
    """

    def __init__(self, folder: Path, record: UndoRecord, graft: Path, candidates: Sequence[Inputs]) -> None:
        self._folder, self._record, self._graft, self._candidates = folder, record, graft, candidates
        check_files(folder, record)
        raw = read_small_file(folder / TENSORS)
        self.groups = dict(prediction.by_word_size(prediction.described_from_bytes(raw)))
        self.sizes = {size: prediction.stream_bytes(group) for size, group in self.groups.items()}
        self._first_block, blocks = {}, 0
        for size, length in self.sizes.items():
            self._first_block[size] = blocks
            blocks += math.ceil(length / BLOCK_BYTES)
        self._corrections = CorrectionReader(SourceFile(folder / CORRECTIONS))
        self._kernel, self._local, self._opening = choose_kernel(None), threading.local(), threading.Lock()
        self._predictors: list[dict[int, Filler]] = []
        self._untried, self._problems = self._open_candidates(), list[str]()
        # A reader's blocks are not aligned with the record's, so two threads want each block at about the same time.
        self.block = cached(LRUCache(THREADS + 2), condition=threading.Condition())(self._new_block)

    def tensors(self) -> Tensors:
        tensors: Tensors = {}
        for group in self.groups.values():
            offset = 0
            for described in group:
                tensors[described.name] = tensor = _Rebuilt(described, self._folder, self, offset)
                offset += tensor.count * described.dtype.size
        return tensors

    def fill(self, word_size: int, offset: int, block: memoryview) -> None:
        """Rebuilds the block at `offset` of the checkpoint's tensors whose values have `word_size` bytes, into `block`.

        Raises if none of the candidate inputs gives the block's stored hash.
        """
        if not hasattr(self._local, "computer"):
            self._local.computer = prediction.computer(self._kernel)
        number, tried = self._first_block[word_size] + offset // BLOCK_BYTES, list[object]()
        while predictor := self._next_predictor(tried):
            predictor[word_size](self._local.computer, offset, block)
            if self._corrections.correct(number, word_size, block):
                return
            tried.append(predictor)
        with self._opening:
            raise self._failure

    def _new_block(self, word_size: int, offset: int) -> memoryview:
        block = memoryview(bytearray(min(BLOCK_BYTES, self.sizes[word_size] - offset)))
        self.fill(word_size, offset, block)
        return block

    def _next_predictor(self, tried: list[object]) -> dict[int, Filler] | None:
        """Returns the functions that predict the checkpoint from a set of inputs that is not in `tried`, or None.

        The set that was opened last comes first, because it was opened when the others failed.
        """
        with self._opening:
            predictor = next((opened for opened in reversed(self._predictors) if opened not in tried), None)
            if predictor is None and (predictor := next(self._untried, None)):
                self._predictors.append(predictor)
            return predictor

    def _open_candidates(self) -> Iterator[dict[int, Filler]]:
        """Yields, for each candidate set of inputs that opens, the functions that predict the checkpoint from it.

        The sets are opened one at a time, because opening one may mean a download.
        """
        for inputs in self._candidates:
            try:
                graft = open_weights(self._graft).tensors
                operands = {role: open_tensors(Source.locate(name), role) for role, name in inputs.items()}
                predictors = {size: prediction.predictor(group, graft, operands) for size, group in self.groups.items()}
            except RegraftError as error:
                self._problems.append(str(error))
            except (LookupError, ValueError):
                self._problems.append(f"{' and '.join(inputs.values())}: these tensors belong to another model.")
            else:
                self._problems.append(f"{' and '.join(inputs.values())}: these values differ from the graft's inputs.")
                yield predictors

    @cached_property
    def _failure(self) -> RegraftError:
        """The error that says why a rebuilt block has the wrong hash: a damaged undo record or graft, or wrong inputs.

        The undo record and the graft have hashes of their own, so those two are checked first.
        """
        if changed := changed_files(self._folder, {CORRECTIONS: self._record.files[CORRECTIONS]}):
            return damaged(self._folder, changed)
        if not self._graft.is_dir():
            return InputError(
                f"{self._graft}: is gone, and the undo record needs it. Put this graft back, or a copy of it."
            )
        if (self._graft / MANIFEST).is_file():
            manifest = read_manifest(self._graft)
            files = {name: record for name, record in manifest.files.items() if ".safetensors" in name}
            if changed := changed_files(self._graft, files):
                return DamagedOutputError(
                    f"{self._graft}: {few(changed)} does not match {MANIFEST}, so the checkpoint's weights cannot be "
                    "rebuilt. Restore the graft from a copy."
                )
        wanted = ", ".join(
            f"{flag_of(role)} (it was {original.pinned})" for role, original in self._record.inputs.items()
        )
        return InputError(
            "\n  ".join(
                [
                    f"{self._folder.parent}: its weights cannot be rebuilt: the graft's inputs are wrong or gone.",
                    *dict.fromkeys(self._problems),
                    f"Put them back, or give `regraft ungraft` a copy of them: {wanted}.",
                ]
            )
        )


class _Rebuilt(Tensor):
    __slots__ = ("_offset", "_rebuilder")

    def __init__(self, described: Described, origin: Path, rebuilder: Rebuilder, offset: int) -> None:
        super().__init__(described.dtype, described.shape, origin)
        self._rebuilder, self._offset = rebuilder, offset

    def read_into(self, start: int, buffer: memoryview) -> None:
        position = self._offset + start * self.dtype.size
        while buffer:
            within = position % BLOCK_BYTES
            part = self._rebuilder.block(self.dtype.size, position - within)[within : within + len(buffer)]
            buffer[: len(part)] = part
            buffer, position = buffer[len(part) :], position + len(part)
