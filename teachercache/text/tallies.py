"""What reading a corpus counted. A cache keeps these in its manifest."""

from pydantic import BaseModel


class SourceSummary(BaseModel):
    name: str
    rows: int
    hash: str  # of the rows' text, so the same for any format and encoding


class RowCounts(BaseModel):
    """`read`, `empty` and `short` are of the whole corpus; `cut` and `no_target` of the rows that were drawn."""

    read: int = 0
    empty: int = 0
    short: int = 0
    cut: int = 0
    no_target: int = 0
