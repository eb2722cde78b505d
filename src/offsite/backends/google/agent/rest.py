"""Google's REST conventions: bearer tokens, retries, pages, and errors told apart."""

import contextlib
import json
import random
import re
import threading
import time
import urllib.parse
from typing import Any, Callable, Dict, Iterator, Optional, TypeVar

from offsite.shared import agent_log
from offsite.shared.errors import OffsiteError, UnreachableError
from offsite.shared.schema import Table

PATIENCE = 90.0  # for how long a request is tried again; a rate limit refills each minute
FIRST_PAUSE = 0.25
LONGEST_PAUSE = 16.0
RATE_LIMITS = ("rateLimitExceeded", "userRateLimitExceeded", "RATE_LIMIT_EXCEEDED")
RESUME_INCOMPLETE = 308
CLOSED_ZONE = (
    r"(?i)unknown zone|denied on '?locations/|location \S+ is not found|resourceLocations"
    r"|read access to project .* was denied"  # the TPU API's words for a zone
)

Result = TypeVar("Result")


class ApiError(OffsiteError):
    """Google answered, and the answer was no. `reason` is its own word for why."""

    def __init__(self, status: int, reason: str, message: str) -> None:
        if status == 401:
            fact, hint, code = "Google Cloud did not accept the login.", "Run `gcloud auth login`.", "logged_out"
        elif status == 403 and reason != "quotaExceeded":
            fact, code = "Google Cloud denied a permission.", "permission_denied"
            hint = "Ask an owner of the project for the permission named above, or to enable the API."
        else:
            fact, code = "Google Cloud refused a request.", "cloud_refused"
            hint = "Check the target's keys against the message above."
        super().__init__(fact, f"{status} {reason}: {message}", hint, code)
        self.status = status
        self.reason = reason
        self.message = message

    @property
    def is_exhausted(self) -> bool:
        """The TPU API answers 429 also for a full quota or zone, which waiting does not cure."""
        is_rate = re.search(r"(?i)per ?(minute|second)", self.message)
        return self.status == 429 and not is_rate and bool(re.search(r"(?i)quota limit|capacity", self.message))

    @property
    def is_closed_zone(self) -> bool:
        """The zone does not exist, or is closed to the project."""
        return self.status < 500 and bool(re.search(CLOSED_ZONE, self.message))

    @property
    def is_transient(self) -> bool:
        return not self.is_exhausted and (self.status in (408, 429) or self.status >= 500 or self.reason in RATE_LIMITS)


@contextlib.contextmanager
def ignoring(status: int) -> Iterator[None]:
    """As `suppress`, for one HTTP status."""
    try:
        yield
    except ApiError as error:
        if error.status != status:
            raise


class Token:
    """One for all threads."""

    def __init__(self, fetch: Callable[[], str]) -> None:
        self._fetch = fetch
        self._value = ""
        self._lock = threading.Lock()

    def get(self, rejected: str = "") -> str:
        with self._lock:
            if self._value in ("", rejected):
                self._value = self._fetch()
                agent_log.hide([self._value])
            return self._value


class Rest:
    def __init__(self, token: Token, patience: float = PATIENCE) -> None:
        """Requests are given up after `patience` seconds."""
        self.token, self._patience = token, patience

    def call(self, method: str, url: str, body: Optional[Table] = None, wait: float = 0.0, **query: Any) -> Table:
        """Every caller makes its request safe to repeat. `wait` is how long the server may hold it."""
        data = json.dumps(body).encode() if body is not None else None if method == "GET" else b""
        return self.send(method, with_query(url, **query), data, {"Content-Type": "application/json"}, read_json, wait)

    def find(self, url: str, **query: Any) -> Optional[Table]:
        """None only when Google says that there is no such thing: a failed query raises."""
        with ignoring(404):
            return self.call("GET", url, **query)
        return None

    def pages(self, url: str, **query: Any) -> Iterator[Table]:
        while True:
            page = self.call("GET", url, **query)
            yield page
            if not page.get("nextPageToken"):
                return
            query["pageToken"] = page["nextPageToken"]

    def send(
        self,
        method: str,
        url: str,
        data: Optional[bytes],
        headers: Dict[str, str],
        read: Callable[[Any], Result],
        wait: float = 0.0,
    ) -> Result:
        """Returns read(response). A reply that breaks off is asked for again, so `read` may run more than once."""
        import http.client
        import urllib.request

        give_up = time.monotonic() + self._patience
        pause, rejected = FIRST_PAUSE, ""
        while True:
            token = self.token.get(rejected)
            request = urllib.request.Request(url, data, headers, method=method)
            request.add_unredirected_header("Authorization", "Bearer " + token)
            try:
                with _open(request, min(self._patience, 60.0) + wait) as response:
                    return read(response)
            except ApiError as error:
                if error.status == 401 and not rejected:
                    rejected = token
                    continue
                if not error.is_transient:
                    raise
                last = error.evidence
            except (OSError, http.client.HTTPException) as error:
                last = str(error) or type(error).__name__
            if time.monotonic() + pause > give_up:
                evidence = f"{method} {url.split('?')[0]}: {last}"
                raise UnreachableError("Google Cloud gave no answer.", evidence, "Try again later.", "unreachable")
            time.sleep(pause * random.uniform(0.5, 1.0))
            pause = min(2 * pause, LONGEST_PAUSE)


def with_query(url: str, **query: Any) -> str:
    return url + ("&" if "?" in url else "?") + urllib.parse.urlencode(query) if query else url


def read_json(response: Any) -> Table:
    try:
        return dict(json.loads(response.read().decode() or "{}"))
    except (ValueError, TypeError):
        raise ConnectionError("the reply is not a JSON object") from None


def _open(request: Any, timeout: float) -> Any:
    import urllib.error
    import urllib.request

    try:
        return urllib.request.urlopen(request, timeout=timeout)
    except urllib.error.HTTPError as reply:
        if reply.code == RESUME_INCOMPLETE:
            return reply
        with reply:
            raise _api_error(reply.code, reply.read().decode(errors="replace")) from None


def _api_error(status: int, text: str) -> ApiError:
    try:
        error = json.loads(text)["error"]
        reasons = [entry["reason"] for entry in error.get("errors", []) + error.get("details", []) if "reason" in entry]
        return ApiError(status, reasons[0] if reasons else error.get("status", ""), error.get("message", ""))
    except (ValueError, KeyError, TypeError, AttributeError):
        return ApiError(status, "", text[:300])
