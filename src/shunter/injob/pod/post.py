"""The script that posts the end of a job or a study to a webhook.

A supervisor runs it by its path, and a hook's pod calls `main`. It tries until the server accepts or refuses the event,
or until it is stopped at its deadline. The URL may be a secret, so it is never printed.
"""

import base64
import http.client
import os
import sys
import time
import urllib.error
import urllib.parse
import urllib.request

_ANSWER_SECONDS = 10
_LONGEST_PAUSE_SECONDS = 60
_WORTH_REPEATING = (408, 425, 429)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Follows no redirect. urllib would follow one with a GET, and the event would be lost in silence."""

    def redirect_request(self, *_: object) -> None:
        return None


def main(url: str, event: str) -> int:
    """Post the event, again with backoff while the server is away or busy. Return the exit code."""
    parts, headers = urllib.parse.urlsplit(url), {"Content-Type": "application/json", "User-Agent": "shunter"}
    if parts.username is not None:
        login = urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
    bare = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    opener, pause = urllib.request.build_opener(_NoRedirects), 1
    while True:
        try:
            request = urllib.request.Request(bare, os.fsencode(event), headers)
            with opener.open(request, timeout=_ANSWER_SECONDS) as answer:
                print(f"the server answered {answer.status}")
                return 0
        except urllib.error.HTTPError as error:
            print(f"the server answered {error.code}", flush=True)
            if error.code < 500 and error.code not in _WORTH_REPEATING:
                return 1
        except (OSError, http.client.HTTPException) as error:
            print(f"no answer: {getattr(error, 'reason', error)}", flush=True)
        except ValueError:
            print("the URL cannot be used")
            return 1
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


if __name__ == "__main__":
    sys.exit(main(os.environ["_SHUNTER_WEBHOOK"], os.environ["SHUNTER_EVENT"]))
