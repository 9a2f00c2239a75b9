"""MolPath: from H&E whole-slide images to validated predictions and survival analyses."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from molpath_platform.api.method_check import check_method
    from molpath_platform.api.model import Model, load_model
    from molpath_platform.api.project import Project, open_project
    from molpath_platform.errors import MolPathError
    from molpath_platform.nuclei.measure import measure_nuclei
    from molpath_platform.nuclei.segment import segment_nuclei
    from molpath_platform.slides.masks import compute_masks
    from molpath_platform.slides.read_tiles import read_tiles
    from molpath_platform.warehouse.connection import connect

__all__ = [
    "Model",
    "MolPathError",
    "Project",
    "check_method",
    "compute_masks",
    "connect",
    "load_model",
    "measure_nuclei",
    "open_project",
    "read_tiles",
    "segment_nuclei",
]

# Loaded on first use, so that SQL needs no imaging library and a GPU host needs no DuckDB.
_MODULE_BY_NAME = {
    "open_project": "api.project",
    "Project": "api.project",
    "load_model": "api.model",
    "Model": "api.model",
    "check_method": "api.method_check",
    "MolPathError": "errors",
    "connect": "warehouse.connection",
    "compute_masks": "slides.masks",
    "read_tiles": "slides.read_tiles",
    "segment_nuclei": "nuclei.segment",
    "measure_nuclei": "nuclei.measure",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
