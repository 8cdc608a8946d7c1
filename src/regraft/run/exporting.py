"""Which grafts are yet to be exported. The wish is in the markers, so that every command holds the same files back."""

from collections.abc import Sequence
from typing import NamedTuple

from regraft.run.classify import State
from regraft.run.markers import RUN, Markers
from regraft.run.scan import CheckpointStatus
from regraft.run.tuned import chosen_model


class Wish(NamedTuple):
    grafts: str
    types: str  # Joined by "+".
    judge: str  # The key of the evaluation and the gate. Empty if nothing is scored.

    def is_written(self, status: CheckpointStatus) -> bool:
        return status.export is not None and {*status.export.manifest.types} == {*self.types.split("+")}

    def is_met(self, status: CheckpointStatus) -> bool:
        if not (status.export and self.is_written(status)):
            return False
        verdicts = (status.export.scores.get(kind) for kind in status.export.manifest.types)
        return not self.judge or all(each and each.judged_with == self.judge for each in verdicts)


def wish_for(markers: Markers, wish: Wish | None) -> None:
    if markers.keys(RUN, "exporting") != ({"-".join(wish)} if wish else set()):
        markers.forget(RUN, "exporting")
        if wish:
            markers.mark(RUN, "exporting", "-".join(wish))


def unexported(markers: Markers, statuses: Sequence[CheckpointStatus]) -> list[CheckpointStatus]:
    """With those that may yet pass the gate, and those whose export has failed another gate than today's."""
    if not (keys := markers.keys(RUN, "exporting")):
        return []
    wish, best = Wish(*min(keys).split("-")), chosen_model(statuses)
    return [
        status
        for status in statuses
        if status.state in (State.GRAFTED, State.FINAL)
        and not _has_failed_by_itself(status)
        and (wish.grafts == "all" or status is best or status.label == "gated")
        and not wish.is_met(status)
    ]


def _has_failed_by_itself(status: CheckpointStatus) -> bool:
    """Whether the gate, or a tuned model's search, has refused the graft itself and not only its exported files."""
    of_its_files = sum(len(each.gate_failures) for each in status.export.scores.values()) if status.export else 0
    return status.scores is not None and len(status.scores.gate_failures) > of_its_files
