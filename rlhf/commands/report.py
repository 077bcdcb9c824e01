"""`rlhf report`: the curves of live or finished runs. It imports no torch, and writes nothing but its page."""

import hashlib
from pathlib import Path

from rlhf.config.schema import ReportSettings
from rlhf.errors import UserError
from rlhf.evaluation.run_log import read_runs
from rlhf.evaluation.run_report import report_on
from rlhf.runtime.console import Terminal
from rlhf.runtime.storage import replacing, writing

_PAGE = "curves.html"


def report(settings: ReportSettings) -> Path:
    logs = read_runs(settings.runs)
    out = Path(settings.out or Path(settings.runs[0] if len(settings.runs) == 1 else ".", _PAGE))
    _check_place(out)
    terminal, found = Terminal(), report_on(logs)
    terminal.show(found)
    page = found.page().encode()
    with replacing(out.resolve()) as scratch:
        scratch.write_bytes(page + _seal(page))
    terminal.say(f"\nreport: see {out}")
    return out


def _seal(page: bytes) -> bytes:
    """A page's last line, by which it is known to be this command's, and unchanged."""
    return f"\n<!-- rlhf report {hashlib.sha256(page).hexdigest()[:16]} -->\n".encode()


def _check_place(out: Path) -> None:
    with writing(out):
        if out.suffix not in (".html", ".htm") or out.is_dir():
            raise UserError(f"out is {out}, but must name an HTML file, such as {_PAGE}")
        if out.name == "report.html" and (out.parent / "run.json").exists():
            raise UserError(f"{out} is kept for that run's own report: choose another --out")
        if out.exists():
            stored = out.read_bytes()
            if not stored.endswith(_seal(stored[: -len(_seal(b""))])):
                raise UserError(f"{out} was not written by rlhf report, or has changed since: choose another --out")
