"""Finds the values of which only the first elements of each row can matter, for a count known at run time.

A prefix (ir/prefixes.py) whose fill changes no sum or maximum need be read only that far. So need whatever it alone
reads, place by place. Vector code goes on to the end of a run of places, so the rows must be whole runs.
"""

from icosa.ir.graph import Node, Program
from icosa.ir.loops import Loop
from icosa.ir.ops.attention import PLACE_RUN
from icosa.ir.prefixes import prefix_of


def _count_read(reader: Node) -> Node | None:
    """The count, if the node sums or compares the rows of a prefix whose fill adds nothing."""
    rows = reader.inputs[0] if reader.op in ("reduce_sum", "reduce_max", "value_sum") else None
    if not rows or not (prefix := prefix_of(rows)) or rows.shape[-1] % PLACE_RUN or rows in reader.inputs[1:]:
        return None
    if reader.op != "value_sum" and reader.attributes["axes"] != (len(rows.shape) - 1,):
        return None
    is_neutral = prefix.fill == (rows.bounds[0] if reader.op == "reduce_max" else 0)
    fewest, most = prefix.count.bounds
    return prefix.count if is_neutral and fewest >= 1 and most <= rows.shape[-1] else None


def _reads_by_place(reader: Node, operand: Node) -> bool:
    """Whether each place of the reader's rows needs only the same place of the operand's."""
    if reader.op == "take":
        return operand is not reader.table and len(reader.table.shape) == 1 and not reader.rearranges
    return (reader.elementwise or reader.op == "reshape") and reader.shape[-1:] == operand.shape[-1:]


def live_counts(program: Program) -> dict[Node, Node]:
    """The count for each such value, and for each node that reduces one."""
    readers = {node: count for node in program.nodes if (count := _count_read(node))}
    in_loops = {node for loop in program.loops.values() for node in loop.members}
    readers = {node: count for node, count in readers.items() if count not in in_loops}
    values, outputs = dict[Node, Node](), set(program.outputs.values())

    def needed_by(user: Node, node: Node) -> Node | None:
        if user in readers:
            return readers[user] if user.inputs[0] is node else None
        return values[user] if user in values and _reads_by_place(user, node) else None

    for node in reversed(program.nodes if readers else ()):
        can_stop = node.op == "key_scores" or any(_reads_by_place(node, x) for x in node.inputs)
        if not can_stop or node in outputs:
            continue
        counts = {needed_by(user, node) for user in program.users[node]}
        if len(counts) == 1 and (count := counts.pop()) and count.serial < node.serial:
            values[node] = count
    return readers | values


def start_shows(program: Program, loop: Loop, carry: Node) -> bool:
    """Whether anything can read a carry's first value.

    Nothing can if each turn writes its own row, and only loops of the same count read it, each turn its own row.
    """
    write = loop.carried[carry]
    if not loop.only_collects or write.attributes["axis"]:
        return True
    afters = [x for x in program.users[carry] if x.op == "after"]
    if not set(afters).isdisjoint(program.outputs.values()):
        return True
    reads = (x for table in afters for x in program.users[table])
    return not all(x.op == "take" and not x.attributes["axis"] and _is_turn(x.index, loop.count) for x in reads)


def _is_turn(node: Node, count: Node) -> bool:
    return node.op == "loop" and node.inputs[0] is count
