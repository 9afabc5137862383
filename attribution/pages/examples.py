"""Sentences that show the templates which a student shares with one candidate: Figure 4 of Wadhwa et al."""

import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from teachercache.attribution.features.answers import Answers
from teachercache.attribution.features.tagging import TEMPLATE_LENGTH, Tagged
from teachercache.attribution.inquiry import Inquiry

TEMPLATES = 4  # for a candidate
WORDS_AROUND = 12
_NOT_WORDS = {"XX", "NFP", "SYM", "HYPH", "LS", "ADD"}


class Excerpt(NamedTuple):
    before: str
    match: str
    after: str


class SharedTemplate(NamedTuple):
    template: str
    rates: tuple[float, float, float]  # in 10,000 templates: the student's, the candidate's, the next candidate's
    ours: Excerpt
    theirs: Excerpt


def shared_templates(inquiry: Inquiry, student: Answers, candidate: Answers) -> list[SharedTemplate]:
    """Find the templates that both use far more than any other candidate, by rate, since answers differ in length."""
    counts, rivals = inquiry.templates, [each for each in inquiry.lineup.candidates if each is not candidate]
    totals = {answers: max(each.total(), 1) for answers, each in counts.items()}

    def rates(template: str) -> tuple[float, float, float]:
        ours, theirs, *others = (1e4 * counts[each][template] / totals[each] for each in (student, candidate, *rivals))
        return ours, theirs, max(others)

    def excess(template: str) -> float:
        ours, theirs, others = rates(template)
        return min(ours, theirs) - others

    common = sorted(template for template, n in counts[student].items() if n > 2 and _is_readable(template))
    return [
        SharedTemplate(
            template,
            rates(template),
            *(next(_excerpts(inquiry.tags[each], template.split())) for each in (student, candidate)),
        )
        for template in heapq.nlargest(TEMPLATES, common, excess)
        if excess(template) > 0
    ]


def _is_readable(template: str) -> bool:
    """Whether a template is mostly words. Runs of markup make poor examples."""
    return sum(tag[:1].isalpha() and tag not in _NOT_WORDS for tag in template.split()) >= TEMPLATE_LENGTH - 1


def _excerpts(answers: Sequence[Tagged], tags: list[str]) -> Iterator[Excerpt]:
    for each in answers:
        for start, stop in each.sentences():
            for first in range(start, stop - len(tags) + 1):
                if each.tags[first : (last := first + len(tags))] == tags:
                    left, right = max(start, first - WORDS_AROUND), min(stop, last + WORDS_AROUND)
                    match = "".join(each.words[first:last])
                    space = " " if match.endswith(" ") else ""
                    yield Excerpt(
                        ("… " if left > start else "") + "".join(each.words[left:first]),
                        match.rstrip(),
                        space + "".join(each.words[last:right]) + ("…" if right < stop else ""),
                    )
