"""Where the ranks of a stalled attempt were, and which of them differ from the rest."""

import collections
from typing import Dict, List, Optional, Sequence

from offsite.shared.compat import TypedDict
from offsite.shared.text import some_of

RECORD = "stall"
MOST_NAMED = 8


class RankStack(TypedDict):
    rank: Optional[int]  # None if the job has several Pythons, and numbers none
    node: int
    pid: int
    where: str
    in_collective: bool


class Stall(TypedDict):
    ranks: List[RankStack]
    odd_ranks: List[int]
    missing_ranks: List[int]  # of which no process was found


def compare(ranks: List[RankStack], world_size: int) -> Stall:
    """Without a majority in one place, the odd ranks are those that the others wait for."""
    numbered = {each["rank"]: each for each in ranks if each["rank"] is not None}
    usual, count = next(iter(collections.Counter(each["where"] for each in numbered.values()).most_common(1)), ("", 0))
    odd: List[int] = []
    if count * 2 > len(numbered):
        odd = [rank for rank, each in numbered.items() if each["where"] != usual]
    elif any(each["in_collective"] for each in numbered.values()):
        odd = [rank for rank, each in numbered.items() if not each["in_collective"]]
    return {"ranks": ranks, "odd_ranks": odd, "missing_ranks": sorted(set(range(world_size)) - set(numbered))}


def finding(stall: Stall) -> str:
    """Sentences for the run's message, or none."""
    ranks, odd, missing = stall["ranks"], stall["odd_ranks"], stall["missing_ranks"]
    places = {each["where"] for each in ranks if each["rank"] in odd or not odd}
    at = f": {min(places)}." if len(places) == 1 else "."
    sentences = [f"No process of {_named(missing)} was found."] if missing else []
    if odd:
        sentences.append(f"{_named(odd).capitalize()} {'differ' if odd[1:] else 'differs'} from the rest{at}")
    elif len(places) == 1:
        alone = f"Rank {ranks[0]['rank']} is here" if ranks[0]["rank"] else "Its Python is here"
        sentences.append(("Every rank is in the same place" if ranks[1:] else alone) + at)
    elif places:
        sentences.append("No rank stands out.")
    return " ".join(sentences)


def rows(stall: Stall) -> List[str]:
    """One for each place, those of the odd ranks first."""
    groups: Dict[str, List[int]] = {}
    for each in sorted(stall["ranks"], key=lambda each: each["rank"] not in stall["odd_ranks"]):
        if each["rank"] is not None:
            groups.setdefault(each["where"], []).append(each["rank"])
    return [
        *([f"{_named(stall['missing_ranks'])}: no process was found"] if stall["missing_ranks"] else []),
        *(f"{_named(ranks)}{' (differs)' * (ranks[0] in stall['odd_ranks'])}: {at}" for at, ranks in groups.items()),
        *(f"process {each['pid']}: {each['where']}" for each in stall["ranks"] if each["rank"] is None),
    ]


def _named(ranks: Sequence[int]) -> str:
    return ("ranks " if ranks[1:] else "rank ") + some_of(list(map(str, ranks)), MOST_NAMED)
