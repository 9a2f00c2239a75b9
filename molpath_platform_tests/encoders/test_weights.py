"""Errors for model files that are unavailable."""

import pytest

from molpath_platform.encoders.weights import Weights
from molpath_platform.errors import ConfigError


def test_gated_model_error_names_the_login_command(monkeypatch):
    def raise_unauthorized(*_, **__):
        raise OSError("401: gated")

    monkeypatch.setattr("huggingface_hub.snapshot_download", raise_unauthorized)
    with pytest.raises(ConfigError, match=r"MahmoodLab/UNI2-h .*hf auth login"):
        Weights("uni2-h").fetch_directory()


def test_empty_directory_error_names_the_missing_file(tmp_path):
    with pytest.raises(ConfigError, match=r"config\.json"):
        Weights("empty", tmp_path).fetch_directory()
