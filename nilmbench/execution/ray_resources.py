"""From a trial's `Resources` to the placement group bundle that Tune requests for it."""

from collections.abc import Collection, Mapping

import ray

from nilmbench.execution.trial import Resources

Bundle = dict[str, float]  # amounts by Ray's resource name
WHOLE_NODE = 2**62  # bytes: as a memory estimate, it is capped at the largest node's memory


def get_nodes() -> dict[str, Bundle]:
    """Return the resources of the live nodes that have CPUs, by node ID."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")}


def count_slots(bundle: Bundle, nodes: Mapping[str, Bundle]) -> int:
    """Return how many trials with this bundle fit on the nodes at once."""
    return sum(int(min(node.get(name, 0) / amount for name, amount in bundle.items())) for node in nodes.values())


def create_bundles(requests: Collection[Resources], nodes: Mapping[str, Bundle]) -> dict[Resources, Bundle]:
    """Tune reuses an actor only for an equal bundle, so memory is rounded up to a larger request if no slot is lost."""
    max_memory = int(max((node.get("memory", 0) for node in nodes.values()), default=0))
    default_gpus = float(any(node.get("GPU") for node in nodes.values()))
    bundles: dict[Resources, Bundle] = {}
    for request in sorted(requests, key=lambda request: -request.memory):
        memory = min(request.memory, max_memory) if request.is_memory_estimated else request.memory
        amounts = {"CPU": request.cpus, "GPU": default_gpus if request.gpus is None else request.gpus, "memory": memory}
        bundle: Bundle = {name: amount for name, amount in amounts.items() if amount}
        for other in bundles.values():
            rounded = bundle | {"memory": max(memory, other.get("memory", 0))}
            if count_slots(rounded, nodes) == count_slots(bundle, nodes) > 0 and rounded == other:
                bundle = other
        bundles[request] = bundle
    return bundles
