"""Describes a tree, its search and the cache's tiers in JSON's types.

The HTML view and the server's tree API both use these descriptions.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from . import _core


class _Ending(Protocol):
    @property
    def is_landed(self) -> bool: ...
    @property
    def is_cut(self) -> bool: ...


def _entry(branch: _core.Node | _core.Run, parent: _core.Node | None) -> dict[str, Any]:
    output = branch.output()
    logprobs = output["logprobs"]
    shown = ("text", "reasoning", "raw_text", "finish_reason", "thinking_end", "governor")
    return {
        "id": branch.id(),
        "parent": None if parent is None else parent.id(),
        **{name: output[name] for name in shown},
        "tokens": len(output["token_ids"]),
        "sampled": output["seed"] is not None,
        "running": isinstance(branch, _core.Run),
        "pruned": isinstance(branch, _core.Node) and branch.pruned(),
        "score": math.fsum(logprobs) / len(logprobs) if logprobs else None,
    }


def tree(root: _core.Node, scores: Mapping[int, float]) -> dict[str, Any]:
    """Describes a tree's nodes and its runs in progress, with parents before their children."""
    # The runs are listed before the nodes. A run that ends between the two lines is then found as a
    # node, where the other order would miss it.
    entries = {run.id(): _entry(run, node) for node in root.tree_nodes() for run in node.runs()}
    entries |= {node.id(): _entry(node, node.parent()) for node in root.tree_nodes()}
    for number, entry in entries.items():
        score = scores.get(number) if scores else entry["score"]
        entry["score"] = float(score) if score is not None and math.isfinite(score) else None
    return {
        "nodes": [entries[number] for number in sorted(entries)],
        "scored_by": "scorer" if scores else "logprob",
    }


def outcome(
    answer: str | None, votes: Mapping[str, int], endings: Sequence[_Ending]
) -> dict[str, Any]:
    """Describes the outcome of a search: its answer, its votes and how its paths ended."""
    return {
        "answer": answer,
        "votes": [{"answer": one, "paths": paths} for one, paths in votes.items()],
        "paths": len(endings),
        "paths_landed": sum(ending.is_landed for ending in endings),
        "paths_cut": sum(ending.is_cut for ending in endings),
    }


def memory(engine: _core.Engine) -> list[dict[str, Any]]:
    """Describes the whole engine's use of KV memory on the device, the host and the disk.

    A tier that the engine does not have is left out.
    """
    info, stats = engine.info(), engine.stats()
    tiers = [
        ("device", "kv_cache_bytes"),
        ("host", "host_cache_bytes"),
        ("disk", "disk_cache_bytes"),
    ]
    return [
        {
            "tier": tier,
            "bytes": stats[f"{tier}_bytes"],
            "bytes_live": stats.get(f"{tier}_bytes_live", 0),
            "capacity": info[capacity],
        }
        for tier, capacity in tiers
        if info[capacity]
    ]
