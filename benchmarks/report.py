"""Tables, printed and also written to `benchmarks/results`."""

from pathlib import Path
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Table

RESULTS = Path(__file__).parent / "results"


def spread(values, form=".0f"):
    """The median, and the range if the runs differed."""
    low, middle, high = (format(each, form) for each in (min(values), median(values), max(values)))
    return middle if low == high else f"{middle} ({low} to {high})"


def publish(name, columns, rows):
    table = Table(*columns, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(width=240, highlight=False, markup=False, record=True)
    console.print(table)
    RESULTS.mkdir(exist_ok=True)
    console.save_text(RESULTS / f"{name}.md")
