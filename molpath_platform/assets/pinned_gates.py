"""Keep each stored model version with the gate weights that it was trained with.

A gate is retrained when its examples change. Before its weights are replaced, they are recorded for
every model version that has no such record yet.
"""

from pathlib import Path
from typing import Any

from molpath_platform.assets.plan import format_gate_key
from molpath_platform.config.manifest import Imported, TrainedGate
from molpath_platform.config.schema import Config
from molpath_platform.config.tiles import Gate
from molpath_platform.engine.store import Store
from molpath_platform.integrity import read_checked_json, write_checked_json
from molpath_platform.methods.registry import resolve_study_tiles

_INPUT_SETTINGS = {"size_px", "mpp", "options"}


def dump_input_settings(gate: Gate) -> dict[str, Any]:
    """Return the settings of `gate` that its weights are only valid with."""
    return gate.model_dump(include=_INPUT_SETTINGS)


def record_gate_weights(store: Store, gate_name: str, gate: Gate) -> None:
    """Record the current weights of a gate for the model versions that have no record.

    Args:
        store: The project's store.
        gate_name: The gate's name.
        gate: The gate's configuration.
    """
    current_weights = _load_current_weights(store, gate_name, gate)
    versions = [f"{path.parent.name}/{path.name}" for path in store.models.glob("*/[!.]*/")]
    if current_weights and versions:
        path = _get_record_path(store, gate_name)
        recorded_weights = read_checked_json(path) or {}
        write_checked_json(
            path, dict.fromkeys(sorted(versions), current_weights) | recorded_weights
        )


def apply_pinned_gates(config: Config, store: Store) -> Config:
    """Return `config` with a fixed copy, named `STUDY-GATE`, of each pinned study's gates."""
    studies = dict(config.studies)
    gates = dict(config.gates)
    for study_name, study in config.studies.items():
        if not study.model or isinstance(study, Imported):
            continue
        gate_names = []
        for gate_name in resolve_study_tiles(config, study).gates:
            gate = config.gates[gate_name]
            pinned_gate = _load_pinned_gate(store, gate_name, gate, f"{study_name}/{study.model}")
            gate_names.append(f"{study_name}-{gate_name}" if pinned_gate else gate_name)
            gates[gate_names[-1]] = pinned_gate or gate
        if gate_names:
            studies[study_name] = study.model_copy(update={"gates": tuple(gate_names)})
    return config.model_copy(update={"studies": studies, "gates": gates})


def _load_pinned_gate(store: Store, gate_name: str, gate: Gate, version: str) -> TrainedGate | None:
    """Return the gate of the model `version`, or None if it is built in or has no weights."""
    recorded_weights = read_checked_json(_get_record_path(store, gate_name)) or {}
    weights = recorded_weights.get(version) or _load_current_weights(store, gate_name, gate)
    if not gate.train or not weights:
        return None
    files = {preparation: store.root / path for preparation, path in weights["models"].items()}
    return TrainedGate(**gate.model_dump(exclude={"train"}) | weights["settings"], files=files)


def _load_current_weights(store: Store, gate_name: str, gate: Gate) -> dict[str, Any] | None:
    record = store.get_record(format_gate_key(gate_name, "model"))
    if record is None:
        return None
    settings = record.data.get("settings") or dump_input_settings(gate)
    return {"models": record.data["models"], "settings": settings}


def _get_record_path(store: Store, gate_name: str) -> Path:
    return store.state / "gates" / gate_name / "model_versions.json"
