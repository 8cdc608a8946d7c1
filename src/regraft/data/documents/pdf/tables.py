"""Makes the rows of a PDF's table from its lines: by the table's rules, or else by the gaps between its columns."""

import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence

from regraft.data.documents.hyphens import Joiner
from regraft.data.documents.pdf.pages import Line

Rows = list[list[str]]
_MARKER = re.compile(r"\W|\(?\w{1,3}[.)]")  # A list's bullet or number may stand as far from its text as a cell does.


def ruled_rows(lines: Sequence[Line], joiner: Joiner) -> tuple[Rows, list[Line]]:
    """Returns the rows of the ruled table that the first line is in, and its lines.

    A cell that is merged downwards is repeated in each row. A frame around one column of text gives no rows.
    """
    assert lines[0].place
    grid, cells = lines[0].place[0], defaultdict[tuple[int, int], list[Line]](list)
    for line in lines:
        if line.place and line.place[0] is grid:
            cells[line.place[1:]].append(line)
    taken, columns = [line for cell in cells.values() for line in cell], range(len(grid.columns) - 1)
    if len({column for _, column in cells}) < 2 or len({row for row, _ in cells}) < 2:
        for line in taken:
            line.place = None
        return [], []
    rows: Rows = []
    for number in range(len(grid.rows) - 1):
        row = [cells[grid.first_row_of(number, column), column] for column in columns]
        counts = {len(cell) for cell in row if cell}
        # Some tables have a rule only under the header. Their rows are then the lines that all columns share.
        if number and len(grid.rows) == 3 and len(counts) == 1 and sum(map(bool, row)) > 1:
            rows += [[cell[at].text if cell else "" for cell in row] for at in range(counts.pop())]
        elif any(cells[number, column] for column in columns):
            rows.append([joiner.joined(cell) for cell in row])
    return rows, taken


def aligned_rows(lines: Sequence[Line]) -> tuple[Rows, list[Line]]:
    """Returns the rows of the table without rules that starts at the first line, and its lines. Both may be empty."""
    header = lines[0]
    if len(header.cells) < 2 or header.code or _MARKER.fullmatch(header.cells[0]):
        return [], []
    borders = [start - 2 * header.size for start in header.starts[1:]]
    rows, taken = [header.cells[:]], [header]
    for line in lines[1:]:
        if line.place or not 0 < line.top - taken[-1].top < 3 * line.size:
            break
        columns = [bisect(borders, start) for start in line.starts]
        if len(line.cells) == len(header.cells):
            rows.append(line.cells[:])
        elif len({*columns}) < len(columns) or columns == [0]:
            break
        else:
            if not columns[0]:  # A line with no first cell goes on with the row above.
                rows.append([""] * len(header.cells))
            for column, cell in zip(columns, line.cells, strict=True):
                rows[-1][column] += f" {cell}"
        taken.append(line)
    return (rows, taken) if len(rows) > 1 else ([], [])
