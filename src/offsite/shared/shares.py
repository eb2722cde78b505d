"""Shares of a GPU. They are added up in whole parts, because 0.1 + 0.2 + 0.7 must be exactly one card."""

from typing import Optional

from .schema import Gpus

WHOLE = 10_000  # parts of a card
VARIABLE = "OFFSITE_GPU_FRACTION"


def fraction_of(gpus: Optional[Gpus]) -> Optional[float]:
    return gpus.get("fraction") if gpus else None


def parts_of(fraction: Optional[float]) -> int:
    return round(fraction * WHOLE) if fraction else WHOLE


def how_many(fraction: Optional[float], room: float = 1.0) -> int:
    """Runs of this size that fit in so much of a card."""
    return round(room * WHOLE) // parts_of(fraction)


def amount_of(gpus: Gpus) -> str:
    """As --gpus takes it, without the type."""
    return str(gpus.get("fraction") or gpus["count"])
