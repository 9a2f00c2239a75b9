"""Tests of the failure webhook, against a server on the loopback interface."""

import pytest

from molpath_platform.config.notifications import Notifications
from molpath_platform.engine import notifications
from molpath_platform.engine.notifications import CRASHED_RUN, notify_failures


def test_each_failure_is_posted_once_until_it_is_fixed(tmp_path, webhook, monkeypatch):
    monkeypatch.setenv("HOOK_URL", webhook.url)
    notify_failures(tmp_path, Notifications(), ["a"])
    assert not list(tmp_path.iterdir())
    for failure_ids in (
        ["a"],
        ["a"],
        ["a", "b"],
        ["b"],
        [],
        ["a"],
        [CRASHED_RUN],
        [],
        [CRASHED_RUN],
    ):
        notify_failures(tmp_path, Notifications(webhook="$HOOK_URL"), failure_ids)
    assert [body["failed"] for body in webhook.bodies] == [["a"], ["a", "b"], ["a"], [CRASHED_RUN]]


def test_failed_delivery_warns_without_the_url_and_is_retried(tmp_path, webhook, monkeypatch):
    warnings = []
    monkeypatch.setattr(notifications, "log_warning", warnings.append)
    monkeypatch.delenv("HOOK_URL", raising=False)
    notify_failures(tmp_path, Notifications(webhook="$HOOK_URL"), ["b"])
    assert "$HOOK_URL does not hold" in warnings.pop()
    settings = Notifications(webhook=webhook.url)
    webhook.status = 500
    notify_failures(tmp_path, settings, ["a"])
    notify_failures(tmp_path, settings, ["a"])
    (warning,) = warnings
    assert "500" in warning and "secret" not in warning
    webhook.status = 200
    later_s = notifications.time.time() + 1000
    monkeypatch.setattr(notifications.time, "time", lambda: later_s)
    notify_failures(tmp_path, settings, ["a"])
    assert len(webhook.bodies) == 2


@pytest.mark.parametrize("url", ["file:///tmp/x", "hooks.example", "https://", "$"])
def test_webhook_must_be_a_web_address(url):
    with pytest.raises(ValueError, match="http or https URL"):
        Notifications(webhook=url)


def test_webhook_names_failures_but_no_patient(built_project, harness, webhook):
    project = built_project
    project.config["notifications"] = {"webhook": webhook.url}
    for patient_id in project.tables["new"]:
        (project.root / "new" / f"{patient_id}.h5").unlink()
    project.save()
    assert not harness.execute_request(harness.tick_sensor("keep_current")).success
    assert "0100" in harness.fetch_check("slides", partition="new")["description"]
    harness.tick_sensor()
    (project.root / "molpath.yaml").write_text("cohorts: {new: {where: patient_id != '0100'")
    harness.tick_sensor()
    assert webhook.bodies == [
        {"text": f"MolPath project project: {name} failed.", "project": "project", "failed": [name]}
        for name in ("slides[new]", "molpath.yaml")
    ]
