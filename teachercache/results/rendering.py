"""Self-contained HTML pages. Jinja escapes every value, figures are images, and the page's policy forbids scripts."""

import base64
import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from teachercache import __version__
from teachercache.errors import TeacherCacheError
from teachercache.runtime.files import staged, write_whole
from teachercache.runtime.terminal import write_csv

BLUE = "#1f5fa8"
GREY = "#8a919a"
ORANGE = "#c8581b"
_MARK = b'<meta name="generator" content="teachercache'
_STYLE = {
    "text.parse_math": False,  # names are text
    "svg.fonttype": "none",  # the viewer has fonts for every script
    "svg.hashsalt": "teachercache",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
}


def check_replaceable(page: Path) -> None:
    if page.exists():
        with page.open("rb") as file:
            if _MARK not in file.read(1000):
                raise TeacherCacheError(f"{page} exists, and is not a page that teachercache wrote. Choose another.")


def write_page(page: Path, package: str, template: str, **values: Any) -> None:
    """Render `template` from `package` to `page`. Templates extend this package's page.html."""
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(name, ".") for name in (package, "teachercache.results")])
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    pages.filters["image"] = lambda data, kind="svg+xml": f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    write_whole(page, pages.get_template(template).render(version=__version__, **values).encode())


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with staged(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        write_csv(file, header, rows)


@contextmanager
def plot_style() -> Iterator[None]:
    """Apply the project's matplotlib style. Draw and render plots inside this context."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def render(figure: Figure, format: str) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format=format, dpi=130, metadata={"Date": None} if format == "svg" else None)
    return image.getvalue()
