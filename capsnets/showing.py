"""Results that print as a table, in a terminal and in a notebook."""

import html
from abc import ABC, abstractmethod

import pandas as pd


class ShowsItself(ABC):
    @abstractmethod
    def summary(self) -> tuple[pd.DataFrame, list[str]]:
        """Returns the table, and the notes under it."""

    def __repr__(self) -> str:
        table, notes = self.summary()
        return "\n".join([table.to_string(), *notes])

    def _repr_html_(self) -> str:
        table, notes = self.summary()
        return str(table.to_html()) + "".join(f"<p>{html.escape(note)}</p>" for note in notes)
