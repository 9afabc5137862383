"""Run a teacher language model once, then distil any number of students from its cache."""

from typing import TYPE_CHECKING

from teachercache.lazy import exporter

if TYPE_CHECKING:
    from teachercache.batch import Batch as Batch
    from teachercache.build import build_cache as build_cache
    from teachercache.cache import TeacherCache as TeacherCache
    from teachercache.config import CacheConfig as CacheConfig
    from teachercache.config import RepairConfig as RepairConfig
    from teachercache.errors import TeacherCacheError as TeacherCacheError
    from teachercache.packed import PackedModel as PackedModel
    from teachercache.record import Record as Record
    from teachercache.repair import repair_cache as repair_cache
    from teachercache.sizing import estimate_cache as estimate_cache
    from teachercache.views import sql as sql

__version__ = "0.1.0"

_HOMES = {
    "Batch": "batch",
    "CacheConfig": "config",
    "PackedModel": "packed",
    "Record": "record",
    "RepairConfig": "config",
    "TeacherCache": "cache",
    "TeacherCacheError": "errors",
    "build_cache": "build",
    "estimate_cache": "sizing",
    "repair_cache": "repair",
    "sql": "views",
}
__all__ = list(_HOMES)
__getattr__ = exporter(__name__, _HOMES)
