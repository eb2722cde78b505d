"""Fills {{name}} in commands and variables. Braces that name nothing known are left alone."""

import re
import shlex
from typing import List, Mapping, Optional, Sequence

PLACEHOLDER = re.compile(r"\{\{\s*([^{}\s]+)\s*\}\}")
Words = Mapping[str, Sequence[str]]


def fill_text(text: str, values: Mapping[str, str]) -> str:
    return PLACEHOLDER.sub(lambda match: values.get(match.group(1), match.group(0)), text)


def fill_words(words: Sequence[str], values: Mapping[str, str], lists: Words) -> List[str]:
    filled: List[str] = []
    joined = {**values, **{name: " ".join(map(shlex.quote, items)) for name, items in lists.items()}}
    for word in words:
        whole = PLACEHOLDER.fullmatch(word)
        filled.extend(lists[whole.group(1)] if whole and whole.group(1) in lists else [fill_text(word, joined)])
    return filled


def fill_shell(script: str, values: Mapping[str, str], lists: Words) -> str:
    """Each value is quoted for the place where it lands, so it stays text."""

    def quoted(match: "re.Match[str]") -> str:
        name = match.group(1)
        if name not in values and name not in lists:
            return match.group(0)
        items = lists[name] if name in lists else [values[name]]
        quote = open_quote(script[: match.start()])
        if quote is None:
            return " ".join(map(shlex.quote, items))
        return quote + shlex.quote(" ".join(items)) + quote

    return PLACEHOLDER.sub(quoted, script)


def open_quote(script: str) -> Optional[str]:
    """The quote that is open at the end of a piece of shell text."""
    contexts: List[Optional[str]] = [None]  # one more for each $( that is open
    for match in re.finditer(r"\$\(|[\s\S]", script):
        token, state = match.group(), contexts[-1]
        starts_comment = token == "#" and not script[max(0, match.start() - 1) : match.start()].strip()
        if state == "\\":
            contexts.pop()
        elif state in ("'", "#"):
            if token == ("'" if state == "'" else "\n"):
                contexts.pop()
        elif token == "\\" or (state is None and (token in "'\"" or starts_comment)):
            contexts.append(token)
        elif token == "$(" or (token == "(" and state is None):
            contexts.append(None)
        elif len(contexts) > 1 and token == ('"' if state == '"' else ")"):
            contexts.pop()
    return contexts[-1] if contexts[-1] in ("'", '"') else None
