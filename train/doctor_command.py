"""`tc doctor`."""

from typing import Annotated

import typer

from teachercache.cli.flags import Json
from teachercache.runtime.terminal import print_json, print_table

app = typer.Typer()


@app.command()
def doctor(
    device: Annotated[str, typer.Option(metavar="D", help="cpu, cuda, cuda:N or mps. auto takes the best.")] = "auto",
    json: Json = False,
) -> None:
    """Check each fast path against the plain one on your device, and print versions and a timing for a bug report.

    Example: tc doctor --device cuda:1
    """
    from teachercache.train.doctor import examine

    findings = examine(device)
    if json:
        return print_json(findings)
    rows = [(section, name, value) for section, values in findings.items() for name, value in values.items()]
    print_table(["", "", ""], [[str(x).replace("_", " ") for x in row[:2]] + [str(row[2] or "none")] for row in rows])
