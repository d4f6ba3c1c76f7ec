"""A table's dates and times as seconds. Arrow and DuckDB parse them."""

import re
from contextlib import suppress
from functools import reduce
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_sac.data.formats.options import option
from lightning_sac.data.formats.tables.cells import Cells
from lightning_sac.data.formats.tables.files import connect

DAY = 86_400
DATE = r"^(\w+)[-/. ]+(\w+)[-/., ]+(\d+)([T,_ ]+|$)"
"""Its three parts, which are joined with dashes for the formats below."""
YEAR_FIRST = ["%Y-%m-%d "]
DAY_FIRST = ["%d-%m-%Y ", "%d-%b-%Y ", "%d-%B-%Y ", "%b-%d-%Y ", "%B-%d-%Y "]
MONTH_FIRST = ["%m-%d-%Y "]
TIMES = ("%H:%M:%S", "%H:%M", "%H:%M:%S.%f", "%H:%M:%S,%f", "%I:%M %p", "%I:%M:%S %p", "%I:%M:%S.%f %p", "")
WHOLE = ["%Y-%m-%d %H-%M-%S", "%Y%m%d_%H%M%S", "%Y%m%d-%H%M%S", "%Y-%m", "%a-%b-%d %H:%M:%S %Y"]
ZONES = ("", "%z", " %z", "Z", " %Z")


def holds_dates(cells: Cells, name: str) -> bool:
    spellings = r"\d{1,4}([-/.])\w{1,3}\1\d{2,4}([T ]|$)|\w+ \w+,? \d{4}( \d+:|$)"
    return bool(re.match(spellings, cells.first(name)))


def holds_hours(cells: Cells, name: str) -> bool:
    """Times of day, without a date."""
    return bool(re.match(r"\d+:\d\d", cells.first(name)))


def readings(cells: Cells, names: list[str], format: str | None) -> list[np.ndarray]:
    """A column, or a date and a time of day, as numbers or in seconds.

    There are two readings if day and month could be swapped.
    """
    found = [_values(cells, name, format if name == names[0] else None) for name in names]
    if len(names) == 1 and holds_hours(cells, names[0]):  # Time goes on past midnight.
        return [np.unwrap(found[0][0], discont=0.95 * DAY, period=DAY)]
    return [reduce(np.add, parts) for parts in product(*found) if parts]


def _values(cells: Cells, name: str, format: str | None) -> list[np.ndarray]:
    if format is None and cells.holds_numbers(name) and not holds_dates(cells, name):
        return [cells.column(name).read().reshape(-1).astype(float, copy=False)]
    tried = _parsed(cells, name, format)
    if all(times.null_count for times in tried):
        remedy = f"Correct it, set {option('time_format')}, or name another column with {option('step')}."
        cells.refuse(name, max(times.is_null().to_numpy().argmax() for times in tried), "a time", remedy)
    return [times.to_numpy() / 1e6 for times in tried if not times.null_count]


def _parsed(cells: Cells, name: str, format: str | None) -> list[pa.ChunkedArray]:
    """Microseconds, in each spelling that the first cell may have. Null where a cell does not have it."""
    if format is None or pa.types.is_temporal(cells.table[name].type):
        for kind in (pa.timestamp("ns"), pa.timestamp("ns", "UTC"), pa.duration("ns")):
            with suppress(pa.ArrowException):
                cells.table[name].slice(0, 1).cast(kind)  # Failing on every row would be slow.
                return [pc.divide(cells.table[name].cast(kind).cast(pa.int64()), 1000)]
    text, first = cells.labels(name), cells.first(name)
    if format is not None:
        spellings = [[format]]
    elif holds_hours(cells, name):
        spellings = [list(TIMES[:-1])]
    else:
        orders = [DAY_FIRST] if re.match(r"\d+\.", first) else [DAY_FIRST, MONTH_FIRST]
        spellings = [
            WHOLE + [date + time + zone for zone, date, time in product(ZONES, dates, TIMES)]
            for dates in ([YEAR_FIRST] if re.match(r"\d{4}", first) else orders)
        ]
        text = pc.replace_substring_regex(text, DATE, r"\1-\2-\3 ")
    query = (
        "FROM cells SELECT coalesce(epoch_us(try_strptime(text, ?)), epoch_us(try_cast(text AS INTERVAL)))"
    )
    with connect() as connection:
        connection.register("cells", pa.table({"text": text}))
        return [connection.sql(query, params=[formats]).to_arrow_table()[0] for formats in spellings]
