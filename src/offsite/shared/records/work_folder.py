"""Where a run's copy begins. That is its work folder, unless it also has something from above the project."""

from offsite.shared.schema import PlacedSpec


def copy_top(spec: PlacedSpec) -> str:
    work, nest = spec["work"], spec["nest"]
    return work[: -len(nest) - 1] if nest and not spec["in_place"] and work.endswith("/" + nest) else work
