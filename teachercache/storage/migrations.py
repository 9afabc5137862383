"""One migration for each stored format. Each runs as its data is read, and nothing else knows of an earlier release.

An option that is merely new needs no entry here, since stored work that lacks it counts as having its default. One
whose default has changed needs its former value.
"""

import json
from typing import Any

from teachercache.runtime.hashes import fingerprint
from teachercache.storage.seals import is_sealed, read_sealed_json

# The tables of results whose files may lack their last columns. Those then read as null.
WIDENED_TABLES = {"generations", "evidence", "verdicts", "agreements"}

_FIRST_LAYOUT = (
    "This cache has format 1, whose way of turning conversations into tokens is gone. If it is complete, it still "
    "trains. To finish or repair it, use teachercache at commit 901a3f5, or else build it again in a new folder."
)


def read_manifest_fields(data: bytes, name: str) -> dict[str, Any]:
    """The fields of a cache's or a part's manifest. Raises a ValueError if it is damaged."""
    if is_sealed(data):
        return read_sealed_json(data, name)
    fields = _self_hashed(data, "hash", required=True)
    if fields.get("format_version") in (1, 2):
        # Its parts and its runs know it by the hash of its options as they were stored.
        sources = [source["hash"] for source in fields["sources"]]
        fields["identity"] = fingerprint([fields["options"], fields["fingerprints"], sources])
        fields["options"] = {"long_rows": "cut", "hidden_bits": 0} | fields["options"]
        if fields["options"].pop("layout_version", 1) == 1:
            fields["upgrade_step"] = _FIRST_LAYOUT
    return fields


def read_checkpoint_fields(data: bytes, name: str) -> dict[str, Any]:
    """The fields of a checkpoint's record. Format 1 has no hashes. Raises a ValueError if it is damaged."""
    if is_sealed(data):
        return read_sealed_json(data, name)
    fields = _self_hashed(data, "checksum", required=b'"files"' in data)
    return {"backoffs": 0, "restarted": 0} | fields


def migrate_row(table: str, row: dict[str, Any]) -> dict[str, Any]:
    """A row of results, with the options of a run or a job as today's commands would give them."""
    if table not in ("runs", "jobs"):
        return row
    config = json.loads(row["config"])
    config.pop("layout_version", None)
    if table == "runs":
        config = {"long_rows": "cut", "validate_on_start": False} | config
    return row | {"config": json.dumps(config)}


def _self_hashed(data: bytes, key: str, required: bool) -> dict[str, Any]:
    """Formats 1 and 2 kept the hash of a file's other fields in the field `key`."""
    fields = json.loads(data)
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object")
    stored = fields.pop(key, None)
    if (required or stored is not None) and stored != fingerprint(fields):
        raise ValueError("it does not match its hash")
    return fields
