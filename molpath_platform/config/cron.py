"""Validate the cron expression of a cohort's `schedule`."""

import re
from datetime import UTC, datetime

from cronsim import CronSim, CronSimError

_ALIASES = ("@hourly", "@daily", "@weekly", "@monthly")
_VALUE_COUNT_BY_FIELD = {"minute": 60, "hour": 24, "day": 31, "month": 12, "weekday": 7}
_CRONSIM_EXTENSIONS = re.compile(r"#|(?<!ju)l", re.IGNORECASE)


def check_cron(expression: str) -> str | None:
    """Return why `expression` is not a standard cron expression that fires, or None if it is."""
    if expression in _ALIASES:
        return None
    if len(expression.split()) != len(_VALUE_COUNT_BY_FIELD):
        return "it does not have five fields"
    fields = dict(zip(_VALUE_COUNT_BY_FIELD, expression.split(), strict=True))
    for name, text in fields.items():
        if not _is_parsable({name: text}):
            # cronsim rejects a range that wraps around, such as `fri-mon`, which Dagster runs.
            fields[name] = text.replace("-", ",")
        if (
            re.search(r"-\w+-", text)
            or _CRONSIM_EXTENSIONS.search(text)
            or not _is_parsable({name: fields[name]})
        ):
            return f"{text!r} is not a valid {name}"
        if any(int(step) > _VALUE_COUNT_BY_FIELD[name] for step in re.findall(r"/(\d+)", text)):
            return f"the step in {text!r} exceeds the {_VALUE_COUNT_BY_FIELD[name]} {name}s"
    if not _is_parsable({"day": fields["day"], "month": fields["month"]}):
        return "that day never occurs in that month"
    return None


def _is_parsable(fields: dict[str, str]) -> bool:
    """Return whether cronsim accepts `fields`, by name, with `*` in all other fields."""
    expression = " ".join(fields.get(name, "*") for name in _VALUE_COUNT_BY_FIELD)
    try:
        CronSim(expression, datetime.now(UTC))
    except CronSimError:
        return False
    return True
