"""Decisions that depend on the visible GPUs."""

from molpath_platform import devices
from molpath_platform.api import scaffold


def test_each_gpu_gets_a_worker(monkeypatch):
    monkeypatch.setattr(devices, "count_usable_cores", lambda: 16)
    monkeypatch.setattr(devices, "list_accelerators", lambda: ("cuda:0", "cuda:1"))
    expected = [devices.WorkerResources("cuda:0", 8), devices.WorkerResources("cuda:1", 8)]
    assert devices.allocate_network_workers() == expected


def test_init_selects_a_pathology_encoder_for_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(scaffold, "list_accelerators", lambda: ("cuda:0", "cuda:1"))
    scaffold.create_project(tmp_path)
    assert "encoder: kaiko-ai/midnight" in (tmp_path / "molpath.yaml").read_text()
