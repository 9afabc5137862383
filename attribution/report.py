"""Self-contained HTML pages. Jinja escapes every value, figures are images, and the page's policy forbids scripts."""

import base64
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from teachercache import __version__
from teachercache.attribution import plots
from teachercache.attribution.examples import shared_templates
from teachercache.attribution.inquiry import Inquiry
from teachercache.errors import TeacherCacheError
from teachercache.files import staged

MOST_EXAMPLES = 3  # candidates whose shared templates are shown
_MARK = b'<meta name="generator" content="teachercache'


def check_replaceable(page: Path) -> None:
    if page.exists():
        with page.open("rb") as file:
            if _MARK not in file.read(1000):
                raise TeacherCacheError(f"{page} exists, and is not a page that teachercache wrote. Choose another.")


def write_page(page: Path, template: str, **values: Any) -> None:
    loader = jinja2.PackageLoader("teachercache.attribution", "pages")
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    pages.filters["image"] = lambda svg: "data:image/svg+xml;base64," + base64.b64encode(svg).decode()
    with staged(page) as draft:
        draft.write_text(pages.get_template(template).render(version=__version__, **values), "utf-8")


def write_report(page: Path, inquiry: Inquiry, method: str) -> None:
    lineup, [finding] = inquiry.lineup, inquiry.findings[method]
    [student], candidates = lineup.students, dict(zip(lineup.names, lineup.candidates, strict=True))
    shown = finding.shortlist[:MOST_EXAMPLES] if inquiry.tags else []
    votes = likeness = None
    if method in inquiry.scores:
        [scores] = inquiry.scores[method]
        votes = plots.grids({"": scores.votes.mean(0)[:, None]}, scores.candidates, [student.name], "")
    else:
        files = [student.name, *lineup.names]
        distances = inquiry.signals[0].distances[0].clip(0, 1) * (1 - np.eye(len(files)))
        likeness = plots.grids({"": 1 - distances}, files, files, "")
    write_page(
        page,
        "report.html",
        run=inquiry.folder.name,
        method=method,
        student=student.name,
        finding=finding,
        roles=lineup.roles,
        shared=inquiry.signals[0].shared if inquiry.signals else None,
        leads=plots.leads(finding.evidence, finding.margin) if finding.evidence else None,
        votes=votes,
        likeness=likeness,
        examples={name: shared_templates(inquiry, student, candidates[name]) for name in shown},
    )
