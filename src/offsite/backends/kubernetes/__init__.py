"""Kubernetes, for an ordinary user of one namespace. docs/architecture.md explains its parts."""

from offsite.config.backends import Backend
from offsite.config.keys import Target


class KubernetesTarget(Target, kw_only=True):
    context: str | None = None
    namespace: str | None = None
    volume: str | None = None
    node_selector: dict[str, str] = {}
    queue: str | None = None
    pod: str | None = None
    access_resources: dict[str, str] = {}


KUBERNETES = Backend(
    "kubernetes",
    supports=frozenset({"limits", "several_nodes"}),
    target=KubernetesTarget,
    descriptions={
        "context": "The context in kubectl's configuration. By default, the current one.",
        "namespace": "Where the pods run. By default, the context's namespace.",
        "volume": "The PersistentVolumeClaim that holds the code, the records and the results.",
        "node_selector": "Labels that a job's nodes must have.",
        "queue": "The Kueue queue that admits the jobs.",
        "pod": "A YAML or JSON file that patches the pods, as in `kubectl patch`.",
        "access_resources": "The access pod's requests and limits, where a cluster refuses the usual ones.",
    },
    pinned=("context", "namespace", "volume", "pod"),
    takes_hosts=False,
    runs_images=True,
    provider="offsite.backends.kubernetes.provider:KubernetesProvider",
)
