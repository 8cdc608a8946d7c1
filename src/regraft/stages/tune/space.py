"""Chooses the next blend to try: a short grid along the domain scale, then ever smaller steps around the best so far.

No choice is random, so a search that was killed retraces its steps from the stored scores.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from regraft.run.tuning import Mix

_GRID = (0.7, 0.4)  # Times the plain graft's domain scale.
_STEPS = (0.15, 0.07, 0.03)
_RANGES = {"domain_scale": (0.1, 1.5), "scale": (0.5, 1.5)}


@dataclass(frozen=True)
class Space:
    plain: Mix
    groups: Sequence[tuple[str, ...]]  # The sets of checkpoints that may be averaged.
    has_base: bool  # Without it, the domain scale cannot change.

    def next_mix(self, tried: Collection[Mix], best: Mix | None) -> Mix | None:
        """Returns the next blend to try, or None once every blend around the best has been tried."""
        return next((mix for mix in self._proposals(tried, best or self.plain) if mix not in tried), None)

    def between(self, has_learned: Mapping[Mix, bool]) -> Mix | None:
        """Returns a blend with a domain scale halfway between the lowest that learned and the next lower one tried.

        What was learned fades abruptly, so a blend that both knows the documents and chats may lie only there. Returns
        None once those two domain scales are as close as the smallest step.
        """
        line = {
            mix.domain_scale: learned
            for mix, learned in has_learned.items()
            if mix._replace(domain_scale=self.plain.domain_scale) == self.plain
        }
        high = min((scale for scale, learned in line.items() if learned), default=0)
        low = max((scale for scale in line if scale < high), default=high)
        return self.plain._replace(domain_scale=round((low + high) / 2, 3)) if high - low > _STEPS[-1] else None

    def _proposals(self, tried: Collection[Mix], best: Mix) -> Iterator[Mix]:
        yield self.plain
        for share in _GRID if self.has_base else ():
            yield self.plain._replace(domain_scale=round(share * self.plain.domain_scale, 3))
        for step in _STEPS:
            if self.has_base:
                yield from _beside(best, "domain_scale", step, tried)
            # Other checkpoints get one trial each. One that wins it is then refined like any other.
            yield from (best._replace(checkpoints=group) for group in self.groups if not _is_among(group, tried))
            yield from _beside(best, "scale", step, tried)


def groups_of(newest_first: Sequence[str], best_scored: str | None) -> list[tuple[str, ...]]:
    """Returns the sets of checkpoints to try.

    They are the newest, the one whose plain graft is best, the means of the newest 2, 4, 8…, and one from the middle.
    """
    sizes = [2**power for power in range(1, (len(newest_first) - 1).bit_length() + 1)]
    singles = [(name,) for name in (newest_first[0], best_scored) if name]
    middle = (newest_first[len(newest_first) // 2],)
    return list(dict.fromkeys([*singles, *(tuple(newest_first[:size]) for size in sizes), middle]))


def _is_among(group: tuple[str, ...], tried: Collection[Mix]) -> bool:
    return any(mix.checkpoints == group for mix in tried)


def _beside(best: Mix, axis: str, step: float, tried: Collection[Mix]) -> Iterator[Mix]:
    """Yields the blends that are one step above and below `best` in the scale named by `axis`.

    A step is left out if it would lead past, or nearly onto, a blend that was already tried and was worse.
    """

    def at(value: float) -> Mix:
        return best._replace(**{axis: value})  # type: ignore[arg-type]

    here, (least, most) = getattr(best, axis), _RANGES[axis]
    on_the_line = [getattr(mix, axis) for mix in tried if mix == at(getattr(mix, axis))]
    for move in (step, -step):
        is_bracketed = any(0 < (value - here) / move < 1.25 for value in on_the_line)
        if least <= (value := round(here + move, 3)) <= most and not is_bracketed:
            yield at(value)
