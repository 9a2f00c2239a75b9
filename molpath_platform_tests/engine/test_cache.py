"""Tests of the stored form of job results."""

from molpath_platform.engine.cache import CacheEntry
from molpath_platform.errors import SlideFailure, SlideFailureCode
from molpath_platform.tasks.results import FeatureResult, TilingResult


def test_result_is_stored_under_its_field_names(tmp_path):
    result = FeatureResult(n_tiles=2, mean=[0.5], content="abc", encoder=None)
    entry = CacheEntry(tmp_path, "key")
    entry.commit_result(result.to_summary())
    summary = entry.read_result()
    assert summary.keys() == {"n_tiles", "mean", "content", "encoder", "digests"}
    assert FeatureResult.from_summary(summary) == result


def test_result_with_files_keeps_its_fields_and_its_failure():
    failure = SlideFailure(SlideFailureCode.NO_TISSUE, "No usable tissue.")
    result = TilingResult(
        {"kept": 0}, 224, [None], None, None, [255] * 3, None, files=[".npz"], failure=failure
    )
    assert result.to_summary()["reason"] == failure.message
    assert TilingResult.from_summary(result.to_summary()) == result


def test_cached_failure_without_a_code_is_other():
    failure = TilingResult.from_summary({"reason": "Unreadable.", "is_transient": False})
    assert failure == SlideFailure(SlideFailureCode.OTHER, "Unreadable.")
