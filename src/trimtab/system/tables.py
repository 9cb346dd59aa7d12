"""The look of tables in a terminal."""

from rich import box
from rich.table import Table
from rich.text import Text

Line = str | Text | Table


def new_table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table
