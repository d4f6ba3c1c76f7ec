"""Results as CSV files that grow row by row, and as Markdown tables."""

import csv
import hashlib
import math
import platform
import statistics
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

RESULTS = Path(__file__).parents[1] / "results"
Rows = list[dict[str, str]]


def cpu_model() -> str:
    """Virtual machines give several generations one name, so the family and model are part of it."""
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    return f"{fields['model name']} (family {fields.get('cpu family')} model {fields.get('model')})"


def only_cpu(rows: Rows) -> str:
    """The CPU that all rows were measured on."""
    models = sorted({row["cpu"] for row in rows})
    if len(models) > 1:
        raise SystemExit(f"Times from different CPUs cannot be compared: {' and '.join(models)}.")
    return "".join(models) or "a CPU that was not recorded"


def runs_by_cpu(rows: Rows) -> Counter[str]:
    """How many learning runs each CPU made. The learners on one task and seed must have had the same."""
    runs: Counter[str] = Counter()
    for group in grouped(rows, "env", "seed").values():
        runs[only_cpu(group)] += len({row["learner"] for row in group})
    return runs


def read(path: Path) -> Rows:
    if not path.exists():
        return []
    with _lock(path):
        return list(csv.DictReader(path.read_text().splitlines()))


def append(path: Path, *rows: dict[str, Any]) -> None:
    """Several processes may append to one file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with _lock(path), path.open("a+", newline="") as file:
        file.seek(0)
        header = next(csv.reader([file.readline()]))
        if header and header != list(rows[0]):
            raise SystemExit(f"{path} has the columns {header}, not {list(rows[0])}. Write to another file.")
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        if not header:
            writer.writeheader()
        writer.writerows(rows)


@contextmanager
def claim(path: Path, *run: object) -> Iterator[bool]:
    """True if no other process is making this run for this file. The claim ends with its process."""
    lock = _lock(path, *run)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        yield False
        return
    try:
        yield True
    finally:
        lock.release()


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    lines.insert(1, "|---|" + "--:|" * (len(header) - 1))
    return "\n".join(lines)


def grouped(rows: Rows, *columns: str) -> dict[tuple[str, ...], Rows]:
    groups: dict[tuple[str, ...], Rows] = {}
    for row in rows:
        groups.setdefault(tuple(row[column] for column in columns), []).append(row)
    return groups


def median(rows: Rows, column: str, **where: str) -> float:
    """Over the rows that have the values in `where`. NaN if there are none."""
    values = [float(row[column]) for row in rows if where.items() <= row.items()]
    return statistics.median(values) if values else math.nan


def cell(value: float, form: str = ",.0f") -> str:
    return "-" if math.isnan(value) else format(value, form)


def every_row(rows: Rows) -> str:
    columns = [column for column in rows[0] if column not in ("revision", "cpu")]
    return table(columns, ([row[column] for column in columns] for row in rows))


def _lock(path: Path, *names: object) -> Any:
    digest = hashlib.sha256(repr((str(path.resolve()), *names)).encode()).hexdigest()[:16]
    return FileLock(Path(tempfile.gettempdir()) / "lightning_sac_benchmarks" / f"{digest}.lock")
