"""The `notifications` section of `molpath.yaml`."""

import re

from pydantic import field_validator

from molpath_platform.config.fields import StrictModel

WEBHOOK_URL_PATTERN = re.compile(r"https?://[^\s/]+\S*")


class Notifications(StrictModel):
    """Where to report failures. By default nothing is sent."""

    webhook: str | None = None
    """A URL, or `$NAME` for the environment variable that holds it."""

    @field_validator("webhook")
    @classmethod
    def _validate_webhook(cls, webhook: str) -> str:
        if not (WEBHOOK_URL_PATTERN.fullmatch(webhook) or re.fullmatch(r"\$\w+", webhook)):
            raise ValueError("must be an http or https URL, or `$NAME` of an environment variable.")
        return webhook
