"""Tells which environment variables hold credentials, so that on a cluster they are kept in a Secret."""

import re

from shunter.injob import variables

_NAME = re.compile(
    r"(^|_)(TOKEN|SECRET|CREDENTIALS?|PASS|PASSPHRASE|PAT|KEY|(API|ACCESS|SECRET|PRIVATE|ACCOUNT)_?KEY(_ID)?)$"
    r"|_PWD$|PASSW(OR)?D$|CONNECTION_?STRING$|^OTEL_\w*HEADERS$",
    re.IGNORECASE,
)
_URL_WITH_LOGIN = re.compile(r"https?://[^\s/@]+@|://[^\s/@:]*:[^\s/@]+@")
_SIGNED_URL = re.compile(r"[?&](sig|(x-amz-|x-goog-)?signature|(access_)?token)=", re.IGNORECASE)


def is_credential(name: str, value: str) -> bool:
    """Return whether the variable is named like a credential, or holds a URL with a password, token or signature."""
    if name in (variables.WEBHOOK, variables.ON_END):  # A hook's address is often its password.
        return True
    return bool(value and (_NAME.search(name) or _URL_WITH_LOGIN.search(value) or _SIGNED_URL.search(value)))
