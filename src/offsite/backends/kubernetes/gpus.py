"""The cluster's GPUs, as far as the user may see them. Most users may not list nodes."""

import re

from offsite.shared.errors import UsageError
from offsite.shared.replies import Gpu, PartitionSummary, Survey

from .kubectl import Kubectl, Object

GPU, PRODUCT = "nvidia.com/gpu", "nvidia.com/gpu.product"
LIVE = "--field-selector=status.phase!=Succeeded,status.phase!=Failed"
# A selector matches only whole values. These are what NVIDIA's feature discovery calls the common cards.
PRODUCTS = (
    *(f"{maker}A100-{form}" for maker in ("NVIDIA-", "") for form in ("SXM4-40GB", "SXM4-80GB", "PCIE-40GB")),
    *(f"NVIDIA-{card}" for card in ("A100-80GB-PCIe", "H100-80GB-HBM3", "H100-PCIe", "H100-NVL", "H200", "H200-NVL")),
    *(f"NVIDIA-{card}" for card in ("B200", "GH200-480GB", "A10", "A10G", "A30", "A40", "L4", "L40", "L40S")),
    *(f"NVIDIA-RTX-{card}" for card in ("A4000", "A5000", "A6000", "6000-Ada-Generation")),
    *(f"NVIDIA-GeForce-{card}" for card in ("GTX-1080-Ti", "RTX-2080-Ti", "RTX-3090", "RTX-4090", "RTX-5090")),
    *(f"Tesla-V100-{form}-{size}GB" for form in ("SXM2", "PCIE") for size in (16, 32)),
    *("Tesla-T4", "Tesla-P100-PCIE-16GB"),
)


def products_for(kubectl: Kubectl, gpu_type: str, node_selector: dict[str, str]) -> list[str]:
    """The values of the GPU label that mean this type. None are needed if the target's selector names it."""
    if any(_is_of(value, gpu_type) for value in node_selector.values()):
        return []
    listed = {_product(node) for node in _nodes(kubectl, node_selector) or []} - {""}
    # A cluster may make nodes on demand, so what it has now does not rule out the others.
    if products := sorted(product for product in {*listed, *PRODUCTS} if _is_of(product, gpu_type)):
        return products
    hint = f"Ask for a number of GPUs, and choose the nodes with the target's `node_selector`, as by their {PRODUCT}."
    has = "It has " + ", ".join(sorted(listed)) if listed else ""
    raise UsageError(f"offsite cannot tell which nodes of {kubectl.host} have {gpu_type} GPUs.", has, hint, "no_gpus")


def most_on_a_node(kubectl: Kubectl, gpu_type: str | None, node_selector: dict[str, str]) -> int:
    nodes = _nodes(kubectl, node_selector)
    products = products_for(kubectl, gpu_type, node_selector) if gpu_type and nodes else []
    if most := max((_capacity(node) for node in nodes or [] if not products or _product(node) in products), default=0):
        return most
    why = "You may not list its nodes." if nodes is None else "It lists no node with such GPUs."
    fact = f"offsite cannot tell how many GPUs a node of {kubectl.host} has."
    raise UsageError(fact, why, "Give a number with --gpus.", "no_gpus")


def survey(kubectl: Kubectl, node_selector: dict[str, str]) -> Survey:
    """The namespace stands for a partition. What is unknown is None."""
    pods = [pod for pod in kubectl.get("pods", LIVE) if _asked(pod)]
    nodes = _nodes(kubectl, node_selector)
    everybodys = kubectl.get_if_allowed("pods", "--all-namespaces", LIVE) if nodes else None
    cards = [] if everybodys is None else [card for node in nodes or [] for card in _cards(node, everybodys)]
    totals = [sum(map(_capacity, nodes))] if nodes is not None else []
    frees = [sum(card["free"] for card in cards)] if cards else []
    for quota in kubectl.get_if_allowed("resourcequotas") or []:
        hard, used = (quota["status"].get(key, {}).get(f"requests.{GPU}", "") for key in ("hard", "used"))
        if hard.isdigit() and used.isdigit():
            totals.append(int(hard))
            frees.append(max(0, int(hard) - int(used)))
    running = sum(bool(pod["spec"].get("nodeName")) for pod in pods)
    summary: PartitionSummary = {
        "name": kubectl.namespace,
        "gpu_type": ", ".join(sorted({_product(node) for node in nodes or []} - {""})) or None,
        "gpus_total": min(totals, default=None),
        "gpus_free": min(frees, default=None),
        "nodes": None if nodes is None else len(nodes),
        "running": running,
        "pending": len(pods) - running,
        "time_limit": None,
    }
    gpus: list[Gpu] = [{**card, "index": index} for index, card in enumerate(cards)]
    return {"gpus": gpus, "error": None, "partitions": [summary]}


def _nodes(kubectl: Kubectl, node_selector: dict[str, str]) -> list[Object] | None:
    return kubectl.get_if_allowed("nodes", "--selector=" + ",".join(map("=".join, node_selector.items())))


def _cards(node: Object, pods: list[Object]) -> list[Gpu]:
    name = node["metadata"]["name"]
    is_ready = any((each["type"], each["status"]) == ("Ready", "True") for each in node["status"].get("conditions", []))
    taken = sum(_asked(pod) for pod in pods if pod["spec"].get("nodeName") == name)
    free = _capacity(node) - taken if is_ready and not node["spec"].get("unschedulable") else 0
    return [
        Gpu(
            index=n, node=name, name=_product(node) or "GPU", free=n < free, memory_used_mib=None, memory_total_mib=None
        )
        for n in range(_capacity(node))
    ]


def _asked(pod: Object) -> int:
    return sum(int(each.get("resources", {}).get("limits", {}).get(GPU, 0)) for each in pod["spec"]["containers"])


def _capacity(node: Object) -> int:
    return int(node["status"].get("allocatable", {}).get(GPU, 0))


def _product(node: Object) -> str:
    return str(node["metadata"].get("labels", {}).get(PRODUCT, ""))


def _is_of(product: str, gpu_type: str) -> bool:
    """By whole words, so that a10 is no A100."""
    words, wanted = (re.findall(r"[a-z0-9]+", text.lower()) for text in (product, gpu_type))
    return set(wanted) <= {*words, *map("".join, zip(words, words[1:], strict=False))}  # noqa: RUF007
