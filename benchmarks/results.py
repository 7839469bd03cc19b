"""Every case's figures in one CSV file, which the entry points share."""

import csv
from collections.abc import Iterable
from pathlib import Path

COLUMNS = "work", "case", "ours ms", "flax ms", "scan ms", "torch ms", "ratio", "ceiling"


def save(folder: Path, rows: Iterable[dict[str, str]]) -> Path:
    """Replaces the rows of these cases, and keeps the others. "flax" is the program or layer without the kernels."""
    path = folder / "cases.csv"
    earlier = csv.DictReader(path.read_text().splitlines()) if path.exists() else ()
    by_case = {row["case"]: row for row in (*earlier, *rows)}
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, restval="-", lineterminator="\n")
        writer.writeheader()
        writer.writerows(by_case.values())
    return path
