"""What a site has set up. Grid Engine has no common names for CPUs, GPUs or memory, so they are looked up."""

import fnmatch
import re
from typing import Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence

from offsite.shared.errors import UsageError

_USUAL_FOR_ONE_NODE = ("smp", "sharedmem", "threaded", "openmp", "omp", "shm")


class Resource(NamedTuple):
    name: str
    kind: str  # INT, MEMORY, BOOL and so on
    counted: str  # YES is for each slot, JOB once on the first node, HOST once on each, and NO not at all


class Environment(NamedTuple):
    """A parallel environment."""

    name: str
    rule: str  # how it places slots: a number on each node, all on one ($pe_slots), or wherever there is room
    starts_tasks: bool  # whether `qrsh -inherit` reaches the job's other nodes

    def slots_on_a_node(self, nodes: int, cpus: int) -> Optional[int]:
        """None unless it is sure to give that many nodes, with at least `cpus` on each."""
        if nodes > 1 and not self.starts_tasks:
            return None
        if self.rule.isdigit():
            return int(self.rule) if int(self.rule) >= cpus else None
        return cpus if nodes == 1 and (self.rule == "$pe_slots" or cpus == 1) else None


class Placement(NamedTuple):
    environment: str
    slots: int  # on each node


class Site:
    def __init__(self, qconf: Callable[..., str]) -> None:
        self.qconf = qconf
        self._resources: Dict[str, Resource] = {}

    def resources(self) -> Dict[str, Resource]:
        """Those that a job may ask for, by name and by shortcut."""
        if not self._resources:
            rows = [line.split() for line in self.qconf("-sc").splitlines() if not line.startswith("#")]
            for name, shortcut, kind, _, requestable, counted, *_ in (row for row in rows if len(row) > 5):
                if requestable != "NO":
                    self._resources[name] = self._resources[shortcut] = Resource(name, kind, counted)
        return self._resources

    def resource(self, name: str, key: str) -> Resource:
        if name not in self.resources():
            raise self.lacks(f"The cluster has no resource called {name}.", key)
        return self.resources()[name]

    def first_of(self, names: Sequence[str]) -> Optional[Resource]:
        """One that is counted comes first, since only that keeps other jobs away."""
        known = [self.resources()[name] for name in names if name in self.resources()]
        return min(known, key=lambda resource: resource.counted == "NO", default=None)

    def lacks(self, fact: str, key: str) -> UsageError:
        counted = sorted({each.name for each in self.resources().values() if each.counted != "NO"})
        hint = f"Set the target's `{key}` to the site's name for it. `qconf -sc` lists every resource."
        return UsageError(fact, "It counts: " + ", ".join(counted), hint, "bad_value")

    def place(self, named: Optional[str], nodes: int, cpus: int) -> Placement:
        """`named` may be a pattern, as for qsub. Then Grid Engine chooses, so every match must give the same."""
        names = self.qconf("-spl").split()
        names.sort(key=lambda name: name not in _USUAL_FOR_ONE_NODE)
        matches = fnmatch.filter(names, named) if named else []
        sizes = {each.slots_on_a_node(nodes, cpus) for each in self._environments(matches)}
        if named and len(sizes) == 1 and None not in sizes:
            return Placement(named, sizes.pop() or cpus)
        seen, fitting = [], []
        for each in self._environments(names):
            seen.append(
                f"{each.name} (allocation_rule {each.rule}{'' if each.starts_tasks else ', no control_slaves'})"
            )
            slots = each.slots_on_a_node(nodes, cpus)
            fitting += [Placement(each.name, slots)] if slots else []
            if slots == cpus and not named:
                break
        if fitting and not named:
            return min(fitting, key=lambda placement: placement.slots)
        raise _no_environment(named, bool(matches), nodes, cpus, seen, fitting)

    def _environments(self, names: Sequence[str]) -> Iterator[Environment]:
        for name in names:
            values = dict(re.findall(r"(?m)^(\w+)[ \t]+(\S+)", self.qconf("-sp", name)))
            yield Environment(name, values.get("allocation_rule", ""), values.get("control_slaves") == "TRUE")


def _no_environment(
    named: Optional[str], exists: bool, nodes: int, cpus: int, seen: List[str], fitting: List[Placement]
) -> UsageError:
    wanted = f"{cpus} CPUs on one node" if nodes == 1 else f"{nodes} nodes" + f" with {cpus} CPUs each" * (cpus > 1)
    if not named:
        fact = f"No parallel environment of the cluster is sure to give {wanted}."
    elif exists:
        fact = f"The parallel environment {named} is not sure to give {wanted}."
    else:
        fact = f"The cluster has no parallel environment called {named}."
    if fitting:
        hint = "Set `parallel_environment` to " + " or ".join(each.environment for each in fitting) + "."
    elif nodes == 1:
        hint = "Ask for fewer --cpus, or give `-pe NAME SLOTS` yourself in `scheduler_args`."
    else:
        hint = "Ask for fewer --cpus or for one node. Or ask the administrator for a parallel environment "
        hint += f"with `allocation_rule {cpus}` and `control_slaves TRUE`."
    return UsageError(fact, "It has: " + (", ".join(seen) or "none"), hint, "unsupported")
