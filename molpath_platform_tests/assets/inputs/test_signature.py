"""Tests of input signatures."""

import json
import tarfile
from dataclasses import replace

import pytest

from molpath_platform.assets.inputs.signature import InputSignature
from molpath_platform.errors import ConfigError
from molpath_platform_tests.integration.test_format_upgrade import ARCHIVE_PATH

SIGNATURE = InputSignature(224, 0.5, "macenko", encoder="a", weights="1", n_features=8)


def test_released_signatures_keep_their_json():
    with tarfile.open(ARCHIVE_PATH) as archive:
        (name,) = (name for name in archive.getnames() if name.endswith("expected.json"))
        models = json.load(archive.extractfile(name))["history"]["models"]
    signatures = {model["contract"] for model in models}
    assert len({tuple(json.loads(text)) for text in signatures}) == 5  # Every kind of input.
    for text in signatures:
        assert json.dumps(InputSignature.from_json(json.loads(text)).to_json()) == text


def test_mismatch_names_each_differing_setting():
    actual = replace(SIGNATURE, encoder="b", weights="2", mpp=1.0)
    with pytest.raises(ConfigError, match=r"x: encoder is b, not a; mpp is 1.0, not 0.5; weights"):
        SIGNATURE.require_match(actual, "x")
    SIGNATURE.require_match(replace(actual, n_features=None), "x")
    SIGNATURE.require_match(replace(SIGNATURE, encoder="renamed"), "x")


def test_unknown_setting_is_refused():
    with pytest.raises(ConfigError, match="unknown setting depth"):
        InputSignature.from_json({"depth": 3})
