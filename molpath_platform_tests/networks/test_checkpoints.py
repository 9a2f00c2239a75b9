"""Checkpoints of the loss scaler, which only float16 training enables."""

import pytest
import torch

from molpath_platform.networks.checkpoints import TrainingState, restore_checkpoint, save_checkpoint


def build_state(scaler):
    network = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(network.parameters())
    return TrainingState(network, optimizer, scaler, best_tensors={"logits": torch.zeros(1, 2)})


@pytest.mark.parametrize(
    ("saved_enabled", "restored_enabled", "expected_scale"),
    [(True, True, 512), (False, True, 4096), (True, False, 1)],
)
def test_loss_scale_is_restored_if_both_runs_use_it(
    tmp_path, saved_enabled, restored_enabled, expected_scale
):
    saved = build_state(torch.GradScaler("cpu", init_scale=512.0, enabled=saved_enabled))
    restored = build_state(torch.GradScaler("cpu", init_scale=4096.0, enabled=restored_enabled))
    save_checkpoint(tmp_path / "checkpoint", saved)
    restore_checkpoint(tmp_path / "checkpoint", restored)
    assert restored.scaler.get_scale() == expected_scale
    assert torch.equal(restored.network.weight, saved.network.weight)


def test_damaged_checkpoint_is_ignored(tmp_path):
    path = tmp_path / "checkpoint"
    saved = build_state(torch.GradScaler("cpu", enabled=False))
    saved.curve = [{"epoch": 1}]
    save_checkpoint(path, saved)
    content = path.read_bytes()
    changed_weight = content[:-1] + bytes([content[-1] ^ 1])
    for damaged_content in (b"", content[:100], changed_weight, content.replace(b": 1}", b": 2}")):
        assert damaged_content != content
        path.write_bytes(damaged_content)
        restored = build_state(saved.scaler)
        restore_checkpoint(path, restored)
        assert restored.curve == []
        assert not torch.equal(restored.network.weight, saved.network.weight)
