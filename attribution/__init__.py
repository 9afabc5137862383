"""Which teacher a student learnt from, judged by its text alone; and the generation of that text."""

from typing import TYPE_CHECKING

from teachercache.lazy import exporter

if TYPE_CHECKING:
    from teachercache.attribution.config import AttributeConfig as AttributeConfig
    from teachercache.attribution.config import GenerateConfig as GenerateConfig
    from teachercache.attribution.config import StudyConfig as StudyConfig
    from teachercache.attribution.generation import generate as generate
    from teachercache.attribution.studies import study as study
    from teachercache.attribution.tracing import attribute as attribute

_HOMES = {
    "AttributeConfig": "config",
    "GenerateConfig": "config",
    "StudyConfig": "config",
    "attribute": "tracing",
    "generate": "generation",
    "study": "studies",
}
__all__ = list(_HOMES)
__getattr__ = exporter(__name__, _HOMES)
