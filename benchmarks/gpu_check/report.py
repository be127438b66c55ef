"""report.md, which is whole after each line that is added, wherever the check is stopped."""

from pathlib import Path

from .jobs import Outcome


class Report:
    def __init__(self, path: Path) -> None:
        self.path, self.failed, self.skipped = path, 0, 0
        self._lines: list[str] = []
        self._details: list[str] = []
        self._columns = 0

    def add(self, *lines: str) -> None:
        print(*lines, sep="\n", flush=True)
        self._lines += lines
        self.path.write_text("\n".join([*self._lines, *self._details, ""]), encoding="utf-8")

    def table(self, heading: str, text: str, *columns: str) -> None:
        self._columns = len(columns)
        self.add("", f"## {heading}", "", text, "")
        self.row(*columns)
        self.row(*["---"] * len(columns))

    def row(self, *cells: str) -> None:
        self.add(f"| {' | '.join([*cells, *[''] * (self._columns - len(cells))])} |")

    def problem(self, name: str, outcome: Outcome) -> None:
        """A row for a job that gave no result. The end of its log goes to the end of the report."""
        if outcome.log_end:
            self._details += ["", f"### {name}: the end of its log", "", "```text", outcome.log_end, "```"]
        if outcome.status == "failed":
            self.failed += 1
            self.row(name, f"**FAILED**: {outcome.reason}")
        else:
            self.skipped += 1
            self.row(name, f"skipped: {outcome.reason}")
