"""Finds the few ops between a top-k and a mask made from it, so that a pass can run them on trial values."""

from icosa.ir.graph import Node, ancestors


def nearest_top_k(node: Node, limit: int) -> Node | None:
    """The latest top-k among the `limit` nearest ancestors of `node`."""
    return next((x for x in reversed(ancestors([node], limit=limit)) if x.op == "top_k"), None)


def ops_between(source: Node, result: Node, limit: int) -> list[Node] | None:
    """The nodes that compute `result`, if they are fewer than `limit` and need only `source` and constants."""
    nodes = ancestors([result], stop=[source], limit=limit)
    if len(nodes) >= limit:
        return None
    for node in nodes:
        is_unknown_input = node.data is None and not node.inputs
        if node is not source and (is_unknown_input or node.op == "opaque"):
            return None
    return nodes
