"""Which of a folder's files belong to the training, validation or test split.

The words are those that `datasets` knows. It takes any name that holds one for a split, and so would keep one book of
a library for being `dog-training.txt`. Here a word counts only where the names show that it means a split.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

Split = Literal["train", "validation", "test"]

_WORD = re.compile(
    r"(?<![a-z])(?:(?P<train>train|training)|(?P<validation>validation|valid|val|dev|development)"
    r"|(?P<test>test|testing|eval|evaluation|devtest|h[eo]ld_?out))(?:set|data)?(?![a-z])(?=(?P<after>[^/]*))"
)
_SHARD = r"\d{5}_of_\d{5}"
_FILLER = re.compile(rf"\..*|{_SHARD}.*|v?\d+[kmb]?|set|data|split|part|shard|_")  # endings, numbers and sizes


class _Label(NamedTuple):
    split: str
    before: str  # the path up to the word
    after: str  # what is left of that file's or folder's name
    plain: bool  # the word stands alone, as in `test-01.jsonl`, `test/` and `books.test`


def choose_split(names: Sequence[str], split: Split) -> list[bool]:
    """For each of a folder's relative paths, whether to read it. A folder with no splits to choose from is read whole.

    Validation and test stand in for each other. Files that name no split count as training data, except that a few
    beside the splits, such as `all.csv` or `unsupervised/`, are left out: they may hold the test rows again.
    """
    names = [re.sub("(?<=[a-z])(?=[A-Z])|[- ]", "_", name).lower() for name in names]
    labels = _labels(names)
    splits = [label.split if label else None for label in labels]
    if split != "train":
        other = "test" if split == "validation" else "validation"
        held_out = split if split in splits else other
        return [each == held_out or held_out not in splits for each in splits]
    places = {label.before for label in labels if label and label.split == "train"}
    if not all(re.search(_SHARD, name) for name in names):  # in the Hub's layout, every name is a split's
        few = 2 * splits.count(None) <= len(splits)
        places &= {label.before for label in labels if few and label and label.split != "train"}
    beside = tuple(place.replace(".", "_") for place in places)
    chosen = [
        each == "train" if each else not name.replace(".", "_").startswith(beside)
        for name, each in zip(names, splits, strict=True)
    ]
    return chosen if any(chosen) else [True] * len(names)


def _labels(names: Sequence[str]) -> list[_Label | None]:
    """Each path's split, where its word counts.

    It does if it stands alone or beside a lone `train`, if a like name has another split's, or if all names have one.
    """
    found: list[_Label | None] = []
    for name in names:
        words = []
        for match in _WORD.finditer(name):
            split = next(group for group in ("train", "validation", "test") if match[group])
            before = name[: match.start()]
            after = _FILLER.sub("", match["after"])
            words.append(_Label(split, before, after, plain=not after and before[-1:] in ("", "/", ".")))
        found.append(max(reversed(words), key=lambda word: word.plain, default=None))  # the last, plain ones first
    if all(found) and any(label.split == "train" for label in found if label):
        return found
    groups = defaultdict(set)
    for label in filter(None, found):
        groups[label.before].add((label.split, label.after))
    paired = set()
    for before, group in groups.items():
        afters = {after for _, after in group}
        if len({split for split, _ in group}) > 1 and ("" in afters or len(afters) < len(group)):
            paired.add(before)
    trains = tuple({label.before for label in found if label and label.plain and label.split == "train"})
    return [x if x and (x.plain or x.before in paired or x.before.startswith(trains)) else None for x in found]
