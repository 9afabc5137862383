"""The page of one attribution."""

from pathlib import Path

from teachercache.attribution.inquiry import Inquiry
from teachercache.attribution.methods.verdict import percent
from teachercache.attribution.pages import drawings
from teachercache.attribution.pages.examples import shared_templates
from teachercache.results.rendering import write_page

MOST_EXAMPLES = 3  # candidates whose shared templates are shown
PAGES = "teachercache.attribution.pages"


def write_report(page: Path, inquiry: Inquiry, method: str) -> None:
    lineup, [finding] = inquiry.lineup, inquiry.findings[method]
    [student], candidates = lineup.students, dict(zip(lineup.names, lineup.candidates, strict=True))
    shown = finding.shortlist[:MOST_EXAMPLES] if inquiry.tags else []
    votes = None
    if method in inquiry.scores:
        [scores] = inquiry.scores[method]
        votes = drawings.grids({"": scores.votes.mean(0)[:, None]}, scores.candidates, [student.name], "")
    write_page(
        page,
        PAGES,
        "report.html",
        run=inquiry.folder.name,
        method=method,
        student=student.name,
        finding=finding,
        roles=lineup.roles,
        shared=inquiry.signals[0].shared if inquiry.signals else None,
        leads=drawings.leads(finding.evidence, finding.margin) if finding.evidence else None,
        votes=votes,
        groups=lineup.groups,
        percent=percent,
        examples={name: shared_templates(inquiry, student, candidates[name]) for name in shown},
    )
