"""Finds the tables on a PDF's page that have rules between their columns."""

from bisect import bisect
from collections.abc import Iterable, Iterator
from ctypes import c_float, c_int
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any, NamedTuple

from pypdfium2 import raw

_NEAR = 3.0  # Rules that are this many points apart, or less, touch or are one rule.
_MOST_PATHS = 5000  # A page with more is a drawing.
_MOST_SEGMENTS = 1000

Stroke = tuple[tuple[float, float], tuple[float, float]]  # The two ends of a straight line.


class _Rule(NamedTuple):
    """A horizontal or vertical line: where it lies, and where it starts and ends."""

    at: float
    start: float
    end: float


@dataclass(eq=False)
class Grid:
    """A ruled table: the borders of its columns and rows, and the rules that show which cells are merged."""

    columns: list[float]
    rows: list[float]
    horizontals: list[_Rule]
    verticals: list[_Rule]

    def cell_at(self, x: float, y: float) -> "tuple[Grid, int, int] | None":
        """Returns this table with the row and column at a point, or None. A merged cell counts as its first."""
        if not (self.columns[0] < x < self.columns[-1] and self.rows[0] < y < self.rows[-1]):
            return None
        row, column = bisect(self.rows, y) - 1, bisect(self.columns, x) - 1
        while column and not _is_drawn(self.verticals, self.columns[column], y):
            column -= 1
        return self, self.first_row_of(row, column), column

    def first_row_of(self, row: int, column: int) -> int:
        """Returns the row in which a cell starts, which is an earlier one if the cell is merged downwards."""
        middle = (self.columns[column] + self.columns[column + 1]) / 2
        while row and not _is_drawn(self.horizontals, self.rows[row], middle):
            row -= 1
        return row


def _is_drawn(rules: list[_Rule], at: float, along: float) -> bool:
    return any(abs(rule.at - at) <= _NEAR and rule.start - _NEAR <= along <= rule.end + _NEAR for rule in rules)


def grids_in(strokes: Iterable[Stroke]) -> list[Grid]:
    """Returns the ruled tables that a page's straight lines make."""
    horizontals, verticals = [], []
    for (x, y), (next_x, next_y) in strokes:
        if abs(y - next_y) < 1 and abs(x - next_x) > _NEAR:
            horizontals.append(_Rule(y, min(x, next_x), max(x, next_x)))
        elif abs(x - next_x) < 1 and abs(y - next_y) > _NEAR:
            verticals.append(_Rule(x, min(y, next_y), max(y, next_y)))
    grids, horizontals, verticals = [], _joined(horizontals), _joined(verticals)
    for _, top, bottom in _joined([rule._replace(at=0) for rule in verticals]):  # Each band of the page that has rules.
        upright = [rule for rule in verticals if top <= rule.start and rule.end <= bottom]
        level = [rule for rule in horizontals if _meets_one_of(upright, rule)]
        columns = _borders([*(rule.at for rule in upright), *(end for rule in level for end in rule[1:])])
        rows = _borders([top, bottom, *(rule.at for rule in level)])
        has_inner_rule = any(columns[0] + _NEAR < rule.at < columns[-1] - _NEAR for rule in upright)
        if len(rows) > 2 and has_inner_rule:
            grids.append(Grid(columns, rows, level, upright))
    return grids


def _meets_one_of(upright: list[_Rule], rule: _Rule) -> bool:
    return any(_is_drawn([other], other.at, rule.at) and _is_drawn([rule], rule.at, other.at) for other in upright)


def strokes_on(page: Any) -> Iterator[Stroke]:
    """Yields the ends of each straight line on a page. A filled shape counts only if it is as thin as a line."""
    left, _, _, top = page.get_bbox()
    paths = list(islice(page.get_objects(filter=[raw.FPDF_PAGEOBJ_PATH], max_depth=1), _MOST_PATHS))
    for path in paths if len(paths) < _MOST_PATHS else ():
        filling, is_stroked, matrix, (x0, y0, x1, y1) = c_int(), c_int(), path.get_matrix(), path.get_bounds()
        raw.FPDFPath_GetDrawMode(path, filling, is_stroked)
        if not is_stroked and min(x1 - x0, y1 - y0) > _NEAR:
            continue
        points, x, y = [], c_float(), c_float()
        for number in range(min(raw.FPDFPath_CountSegments(path), _MOST_SEGMENTS)):
            raw.FPDFPathSegment_GetPoint(segment := raw.FPDFPath_GetPathSegment(path, number), x, y)
            across, up = matrix.on_point(x.value, y.value)
            points.append(((across - left, top - up), raw.FPDFPathSegment_GetType(segment) == raw.FPDF_SEGMENT_LINETO))
        yield from ((start, end) for (start, _), (end, is_line) in pairwise(points) if is_line)


def _joined(rules: list[_Rule]) -> list[_Rule]:
    """Returns the rules, with those that continue each other joined into one."""
    borders, joined = _borders(rule.at for rule in rules), list[_Rule]()
    for rule in sorted(rule._replace(at=borders[bisect(borders, rule.at) - 1]) for rule in rules):
        if joined and joined[-1].at == rule.at and rule.start <= joined[-1].end + _NEAR:
            joined[-1] = joined[-1]._replace(end=max(joined[-1].end, rule.end))
        else:
            joined.append(rule)
    return joined


def _borders(places: Iterable[float]) -> list[float]:
    """Returns the places in order, without those that are near the one before."""
    borders: list[float] = []
    for place in sorted(places):
        if not borders or place - borders[-1] > _NEAR:
            borders.append(place)
    return borders
