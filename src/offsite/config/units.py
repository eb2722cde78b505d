"""Durations, sizes and GPU requests, read and written."""

import math
import re

from offsite.shared.errors import UsageError
from offsite.shared.shares import WHOLE
from offsite.shared.text import format_duration as format_duration
from offsite.shared.text import format_size as format_size

from .keys import GpuRequest

_NUMBER = r"(?:\d{1,18}(?:\.\d{0,18})?|\.\d{1,18})"
SMALLEST_SHARE = 0.01
_SECONDS = {
    **dict.fromkeys(["ms"], 0.001),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
    **dict.fromkeys(["w", "week", "weeks"], 604800),
}


def _plain(value: object) -> str:
    return " ".join(str(value).lower().split())


def parse_duration(value: object) -> float:
    """Seconds. A number with no unit is refused: it is seconds to PBS and minutes to Slurm."""
    text = _plain(value)
    if text == "0":
        return 0.0
    if clock := re.fullmatch(r"(?:(\d{1,5})-)?(\d{1,6}):([0-5]?\d):([0-5]?\d)", text):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return float(((days * 24 + hours) * 60 + minutes) * 60 + seconds)
    if re.fullmatch(_NUMBER, text):
        raise UsageError(f"The time {text} has no unit.", hint=f"Write {text}s, {text}m or {text}h.")
    if re.fullmatch(r"\d+:\d\d", text):
        raise UsageError(f"The time {text} could be hours or minutes.", hint=f"Write {text}:00 or 0:{text}.")
    part = rf"({_NUMBER}) ?([a-z]+)"
    parts = re.findall(part, text[:200])
    whole = re.fullmatch(rf"{part}(?:,? ?(?:and )?{part}){{0,5}}", text)
    if not whole or any(unit not in _SECONDS for _, unit in parts):
        hint = "Write it as 45s, 90m, 2h, 1d12h or 12:00:00."
        raise UsageError(f"{str(value)[:80]!r} is not a length of time.", hint=hint)
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def format_age(seconds: float) -> str:
    """The largest unit only, as in 3d."""
    unit = next((unit for unit in "dhm" if seconds >= _SECONDS[unit]), "s")
    return f"{max(0, int(seconds // _SECONDS[unit]))}{unit}"


def parse_size(value: object) -> int:
    """Bytes. G, GB and GiB are all 2**30, as they are to Slurm and PBS. A rate may end in /s."""
    text = _plain(value).removesuffix("/s")
    if text == "0":
        return 0
    if re.fullmatch(_NUMBER, text):
        raise UsageError(f"The size {text} has no unit.", hint=f"Write {text}MB or {text}GB.")
    match = re.fullmatch(rf"({_NUMBER}) ?(?:([kmgtp])i?b?|b|bytes?)", text)
    if not match:
        raise UsageError(f"{str(value)[:80]!r} is not a size.", hint="Write it as 512MB, 32GB or 1.5TB.")
    return math.ceil(float(match[1]) * (1 << 10 * "bkmgtp".index(match[2] or "b")))


def parse_gpus(value: object) -> GpuRequest:
    """N, all, TYPE, TYPE:N or TYPE:all. N may be a share of one card, as in 0.25 or 1/3."""
    if isinstance(value, GpuRequest):
        return value
    text = _plain(value).removeprefix("gpu:")
    if text == "all":
        return GpuRequest("all")
    kind, _, amount = (part.strip() for part in text.rpartition(":"))
    if re.fullmatch(rf"{_NUMBER}(?:e-\d{{1,3}})?|\d{{1,6}} ?/ ?[1-9]\d{{0,5}}", amount) and not amount.isdigit():
        count, fraction = _count_and_share(amount)
        whole = parse_gpus(f"{kind}:{count}") if kind else GpuRequest(count)
        return GpuRequest(count, whole.type, fraction)
    is_geforce = re.fullmatch(r"[1-9]0[5-9]0", text)
    if re.fullmatch(r"\d{1,6}", text) and not is_geforce:
        return GpuRequest(int(text))
    if re.fullmatch(r"[\d ]+,[\d, ]*", text):
        share = f" A share of one GPU is written {text.replace(',', '.')}." * bool(re.fullmatch(r"0,(5|\d\d+)", text))
        hint = f"Use --gpu-ids {text}.{share}"
        raise UsageError(f"{text} is a list of GPUs, where a count is expected.", hint=hint)
    match = re.fullmatch(r"([a-z0-9](?:[a-z0-9_.+ -]{0,60}[a-z0-9])?)(?: ?: ?(all|[1-9]\d{0,5}))?", text)
    if not match or re.fullmatch(r"true|false|yes|no|none|\d+\.\d+|\d{7,}", match[1]):
        hint = "Write 2, a100, a100:4, all or 0, or 0.25 for a share of one."
        raise UsageError(f"{str(value)[:80]!r} is not a request for GPUs.", hint=hint)
    return GpuRequest("all" if match[2] == "all" else int(match[2] or 1), match[1])


def _count_and_share(text: str) -> tuple[int, float | None]:
    from fractions import Fraction

    amount = Fraction(text.replace(" ", ""))
    if amount.denominator == 1 and amount < 10**6:
        return int(amount), None
    if amount > 1:
        hint = "Ask for a whole number of GPUs, or for less than 1, as in 0.5."
        raise UsageError(f"{text} is neither a number of GPUs nor a share of one.", hint=hint)
    # Rounded down, so that three of 1/3 and six of 0.16667 fit on a card.
    share = math.floor(amount * WHOLE) / WHOLE
    if share < SMALLEST_SHARE:
        raise UsageError(f"{text} of a GPU is too small a share.", hint=f"Ask for {SMALLEST_SHARE} or more.")
    return 1, share
