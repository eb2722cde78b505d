"""Where a log holds secrets. The places can be kept when the values no longer are."""

import json
import mmap
import os
import re
from typing import Callable, Iterable, List, Optional, Sequence, Set, Tuple

from offsite.shared import files
from offsite.shared.records.run_folder import Attempt, read_secrets

SHORTEST = 6
RECORD = "secret-spans"

Span = Tuple[int, int]  # a start and an end


def forms_of(secrets: Iterable[str]) -> Set[str]:
    """Also line by line, and as JSON quotes them. A short value or a number would match a trainer's own figures."""
    forms = {form.strip() for secret in secrets for form in (secret, json.dumps(secret)[1:-1], *secret.splitlines())}
    return {form for form in forms if len(form) >= SHORTEST and not re.fullmatch(r"[-+.\deE]{,11}", form)}


def find_spans(
    path: str, secrets: Iterable[str], more: Optional[Callable[[mmap.mmap], Iterable[Span]]] = None
) -> List[Span]:
    patterns = [re.escape(form.encode("utf-8", "surrogateescape")) for form in forms_of(secrets)]
    if not (patterns or more) or not os.path.getsize(path):
        return []
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        # One search for each, since only a pattern that begins with plain text skips ahead quickly.
        spans = [match.span() for each in patterns for match in re.finditer(each, data)]
        return sorted([*spans, *(more(data) if more else ())])


def keep_spans(attempt: Attempt) -> None:
    """At the attempt's end, while the host still has its secrets."""
    spans = find_spans(attempt.log, read_secrets(attempt).values())
    if spans:
        files.replace_json(attempt.file(RECORD), {"spans": spans}, sync=False)


def spans_in_log(attempt: Attempt) -> Sequence[Span]:
    # In this order, because the record is written before the secrets are deleted.
    secrets = read_secrets(attempt)
    kept = files.read_cache(attempt.file(RECORD))
    return kept["spans"] if kept else find_spans(attempt.log, secrets.values())
