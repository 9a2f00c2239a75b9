"""Post failures to the project's webhook.

Only step ids are sent. They consist of names from the config and from the project's own code,
whereas error messages can name slides and patients.
"""

import json
import os
import time
import urllib.request
from collections.abc import Collection, Mapping
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

from molpath_platform.config.notifications import WEBHOOK_URL_PATTERN, Notifications
from molpath_platform.engine.progress import log_warning
from molpath_platform.engine.steps import Step
from molpath_platform.engine.store import Store
from molpath_platform.errors import format_list
from molpath_platform.integrity import read_rebuildable_json, write_checked_json
from molpath_platform.paths import STATE_NAME

CRASHED_RUN = "run"
"""The failure id of a run that ended abnormally, outside any step."""
_TIMEOUT_S = 10
_RETRY_DELAY_S = 900


def list_failure_ids(steps: Mapping[str, Step], store: Store) -> list[str]:
    """Return the ids of the `steps` whose last attempt failed, and of their failed SQL tests."""
    failure_ids = []
    for step in steps.values():
        if store.get_failure(step.id):
            failure_ids.append(step.id)
        elif step.asset.has_sql_tests and (record := store.get_record(step.id)):
            failure_ids += (f"{step.id}:{name}" for name, error in record.checks.items() if error)
    return failure_ids


def notify_failures(root: Path, settings: Notifications, failure_ids: Collection[str]) -> None:
    """Post `failure_ids`, unless each was already posted and has not been fixed since.

    A delivery error is logged as a warning, and a later call tries again.

    Args:
        root: The project directory.
        settings: The project's `notifications`.
        failure_ids: Everything that is failing now.
    """
    if settings.webhook is None:
        return
    path = root / STATE_NAME / "notifications.json"
    state = read_rebuildable_json(path)
    now_s = time.time()
    # A crash leaves no stored failure, so a crash loop is limited by time instead.
    posted_at_s = {
        failure_id: time_s
        for failure_id, time_s in state.get("posted_at_s", {}).items()
        if (
            now_s < time_s + _RETRY_DELAY_S
            if failure_id == CRASHED_RUN
            else failure_id in failure_ids
        )
    }
    retry_at_s = state.get("retry_at_s", 0) if state.get("attempt") == list(failure_ids) else 0
    new_state: dict[str, object] = {"posted_at_s": posted_at_s}
    if set(failure_ids) - posted_at_s.keys():
        if now_s < retry_at_s:
            return
        if error_message := _post_failures(settings.webhook, root.name, list(failure_ids)):
            log_warning(f"notifications.webhook: the failure was not delivered ({error_message}).")
            new_state |= {"attempt": list(failure_ids), "retry_at_s": now_s + _RETRY_DELAY_S}
        else:
            posted_at_s |= dict.fromkeys(failure_ids, now_s)
    if new_state != state:
        with suppress(OSError):  # The failure may be a full disk.
            write_checked_json(path, new_state)


def _post_failures(webhook: str, project_name: str, failure_ids: list[str]) -> str | None:
    """Return an error message if the request fails. It omits the URL, which is often a secret."""
    url = os.environ.get(webhook[1:], "") if webhook.startswith("$") else webhook
    if not WEBHOOK_URL_PATTERN.fullmatch(url):
        return f"{webhook} does not hold an http or https URL"
    payload = {
        "text": f"MolPath project {project_name}: {format_list(failure_ids)} failed.",
        "project": project_name,
        "failed": failure_ids,
    }
    try:
        request = urllib.request.Request(
            url, json.dumps(payload).encode(), {"Content-Type": "application/json"}
        )
        urllib.request.urlopen(request, timeout=_TIMEOUT_S).close()
    except OSError as error:
        return str(error)
    except (HTTPException, ValueError) as error:
        return type(error).__name__
    return None
