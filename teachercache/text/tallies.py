"""What reading a corpus counted. A cache keeps these in its manifest."""

from pydantic import BaseModel


class SourceSummary(BaseModel):
    name: str
    rows: int
    hash: str  # of the rows' text, so the same for any format and encoding


class RowCounts(BaseModel):
    """Of a corpus: `read`, `empty` and `short` count all its rows, and the others the rows that were drawn."""

    read: int = 0
    empty: int = 0
    short: int = 0
    cut: int = 0
    no_target: int = 0
    malformed: int = 0  # also those that were not drawn, where reading them showed it
    unwanted: dict[str, int] = {}  # rows that the file marks as not to be learnt, by the reason
    conversations: int = 0
    targets: int = 0  # tokens, or 0 where they were not counted
    targets_lost: int = 0  # by the cut, roughly
