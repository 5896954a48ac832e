"""Tables, printed and also written to `benchmarks/results`."""

from pathlib import Path

RESULTS = Path(__file__).parent / "results"


def marked(text, met):
    """A figure that has missed its target is bold."""
    return text if met else f"**{text}**"


def publish(name, columns, rows):
    """The table is in Markdown, as the manual has it."""
    lines = [f"| {' | '.join(map(str, row))} |" for row in (columns, *rows)]
    lines.insert(1, "|---" * len(columns) + "|")
    print(text := "\n".join(lines) + "\n")
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.md").write_text(text)
