"""Calls a webhook when a run ends. Whoever has a webhook's address can post to it, so no message holds it."""

import base64
import contextlib
import json
import re
import threading
import time
from typing import Dict, List, Mapping, Optional, Tuple
from urllib.parse import SplitResult, unquote, urlsplit

from .errors import OffsiteError, UsageError
from .records.endings import outcome_of
from .schema import RunStatus

PATIENCE_SECONDS = 10.0
TRIES = 3
SENT_FIELDS = ("id", "name", "project", "state", "reason", "target", "host", "attempt", "exit_code", "wandb_run_name")
_SERVICES = {"slack": r"(^|\.)slack\.com$", "discord": r"(^|\.)discord(app)?\.com$", "ntfy": r"(^|\.)ntfy\."}


def secret_name(setting: Optional[str]) -> Optional[str]:
    """The variable that holds the address, if the setting is $NAME or ${NAME}."""
    match = re.fullmatch(r"\$(\w+)|\$\{(\w+)\}", setting or "")
    return (match.group(1) or match.group(2)) if match else None


def read_address(setting: str, variables: Mapping[str, str]) -> Tuple[str, SplitResult]:
    """The shape of the message and where it goes. A prefix, as in ntfy+https://, names the shape."""
    name = secret_name(setting)
    if name and not variables.get(name):
        hint = "Export it before the launch, or put it in a file and pass --env-file."
        raise UsageError(f"`notify` names ${name}, which is not set.", "", hint, "missing_secret")
    match = re.fullmatch(
        r"(?:(slack|discord|ntfy|json)\+)?(https?://[!-~]+)", variables[name].strip() if name else setting
    )
    with contextlib.suppress(ValueError):
        url = urlsplit(match.group(2) if match else "")
        if match and url.hostname and url.port != 0:
            known = (shape for shape, pattern in _SERVICES.items() if re.search(pattern, url.hostname or ""))
            return match.group(1) or next(known, "json"), url
    hint = "Give an address that begins with https://, or $NAME for a variable that holds one."
    raise UsageError("`notify` is not the address of a webhook.", "", hint, "bad_webhook")


def announce(url: str, status: RunStatus, variables: Mapping[str, str]) -> None:
    """Returns or raises within PATIENCE_SECONDS, even if a name server or the webhook stalls."""
    shape, address = read_address(url, variables)
    body, headers = compose(shape, status)
    outcomes: List[Optional[str]] = []

    def send() -> None:
        for number in range(TRIES):
            time.sleep(number / 2)
            problem, is_transient = _post(address, body, headers)
            outcomes.append(problem)
            if not is_transient:
                return

    sender = threading.Thread(target=send, daemon=True)
    sender.start()
    sender.join(PATIENCE_SECONDS)
    problem = outcomes[-1] if outcomes else f"no answer within {PATIENCE_SECONDS:g} s"
    if problem:
        fact = f"The webhook at {address.hostname} failed: {problem}."
        raise OffsiteError(fact, "", "Check `notify`, and that this host can reach it.", "webhook_failed")


def compose(shape: str, status: RunStatus) -> Tuple[bytes, Dict[str, str]]:
    text = "{project}/{name} {state} on {host}".format(**status).replace(" timed_out ", " timed out ")
    if status["started_at"] and status["ended_at"]:
        minutes, seconds = divmod(max(0, round(status["ended_at"] - status["started_at"])), 60)
        text += f" after {minutes // 60}:{minutes % 60:02}:{seconds:02}"
    # What follows the first sentence can quote the job's or a tool's output, which is not for a chat room.
    text = " ".join([text + ".", re.split(r"(?<=\.) |\n", status["message"] or "")[0]]).strip()[:1000]
    if shape == "ntfy":
        tag = {"succeeded": "white_check_mark", "pruned": "scissors"}.get(outcome_of(status), "warning")
        return text.encode("utf-8", "replace"), {"Content-Type": "text/plain", "Title": "offsite", "Tags": tag}
    shapes = {
        "slack": {"text": text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")},
        "discord": {"content": text, "allowed_mentions": {"parse": []}},
        "json": {"text": text, "run": {key: value for key, value in status.items() if key in SENT_FIELDS}},
    }
    return json.dumps(shapes[shape]).encode(), {"Content-Type": "application/json"}


def _post(address: SplitResult, body: bytes, headers: Dict[str, str]) -> Tuple[Optional[str], bool]:
    """What went wrong, and whether to try again. A request that may have arrived is not repeated."""
    from http.client import HTTPException
    from urllib import request

    headers = {**headers, "User-Agent": "offsite"}  # Discord refuses urllib's own
    login, _, host = address.netloc.rpartition("@")
    if login:
        headers["Authorization"] = "Basic " + base64.b64encode(unquote(login).encode()).decode()
    # No redirects are followed: one would turn the POST into a GET, and pass for a success.
    opener = request.OpenerDirector()
    for handler in (request.ProxyHandler(), request.HTTPHandler(), request.HTTPSHandler(), request.UnknownHandler()):
        opener.add_handler(handler)
    post = request.Request(address._replace(netloc=host).geturl(), body, headers)
    try:
        with opener.open(post, timeout=PATIENCE_SECONDS) as reply:
            status = reply.status
    except (OSError, HTTPException, ValueError) as error:
        reason = getattr(error, "reason", error)
        return getattr(reason, "strerror", None) or type(reason).__name__, isinstance(reason, ConnectionRefusedError)
    return None if status < 300 else f"HTTP status {status}", status in (429, 502, 503)
