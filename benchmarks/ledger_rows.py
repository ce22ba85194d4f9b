"""The runs that test the papers' claims, as rows of papers.csv. They are chosen and averaged over seeds."""

import statistics
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Rows:
    rows: list[dict[str, Any]]

    def __bool__(self) -> bool:
        return bool(self.rows)

    def where(self, **wanted: str) -> "Rows":
        return Rows([row for row in self.rows if all(row[key] == value for key, value in wanted.items())])

    def values(self, column: str) -> list[float]:
        """One for each seed that has it."""
        rows = [row for row in self.rows if row.get(column)]
        kinds = {(row["model"], row["variant"], row["images"], row["images_seen"]) for row in rows}
        if len(kinds) > 1 or len({row["seed"] for row in rows}) < len(rows):
            raise ValueError(
                f"papers.csv has unlike or repeated runs of {rows[0]['model']} on {rows[0]['data']} in the experiment "
                f"{rows[0]['experiment']!r}. Delete the outdated rows."
            )
        return [float(row[column]) for row in rows]

    def number(self, column: str, style: str = ".3f", scale: float = 1, spread: bool = False) -> str:
        """The mean, or nothing if no run has it."""
        values = [scale * value for value in self.values(column)]
        if spread and len(values) > 1:
            return f"{statistics.fmean(values):{style}} ± {statistics.stdev(values):{style}}"
        return f"{statistics.fmean(values):{style}}" if values else ""

    def percent(self, column: str, digits: int = 1) -> str:
        return self.number(column, f".{digits}f", 100)

    def accuracy(self, digits: int = 1) -> str:
        return self.number("test_accuracy", f".{digits}f", 100, spread=True)
