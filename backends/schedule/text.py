"""Prints a schedule: one line a step, with the views that it reads and where its result lies."""

import json
from collections import defaultdict
from itertools import count

from icosa.backends.codegen.places import Plan
from icosa.backends.schedule import vectors as kinds
from icosa.backends.schedule.steps import Task
from icosa.backends.schedule.vectors import Vector
from icosa.backends.schedule.views import View
from icosa.ir.strided import Strided


def _integers(values: tuple[int, ...]) -> str:
    return f"[{','.join(map(str, values))}]"


class _Printer:
    def __init__(self, plan: Plan) -> None:
        self.offsets = plan.arena.offsets
        self.numbers: dict[Vector, int] = defaultdict(count(1).__next__)

    def name(self, vector: Vector) -> str:
        match vector.home:
            case kinds.Constant(node=node) if node.bounds[0] == node.bounds[1]:
                return str(node.bounds[0])
            case kinds.Constant(node=node):
                return f"@{json.dumps(node.name)}"
            case kinds.Field(record=record, name=name):
                return f"{record}[{json.dumps(name)}]"
        return f"%{self.numbers[vector.home]}"

    def view(self, view: View) -> str:
        name, places = self.name(view.vector), view.places
        if view.is_whole or view.vector.size == 1:
            return name
        if not isinstance(places, Strided):
            return f"{name}<{places.size} listed>"
        return f"{name}<{_integers(places.shape)} by {_integers(places.strides)} from {places.offset}>"

    def op(self, vector: Vector) -> str:
        match vector:
            case kinds.Pointwise():
                return vector.op
            case kinds.Reduction():
                return f"reduce_{vector.op}"
            case kinds.Contraction() | kinds.CacheProduct():
                return vector.node.op
            case kinds.Map():
                return type(vector.kernel).__name__
            case kinds.Store():
                return f"store from {vector.start}:" if vector.operands else "clear"
            case kinds.Updated():
                return "update in place" if vector.in_place else "update"
        return "top_k" if isinstance(vector, kinds.TopK) else "read"

    def definition(self, vector: Vector) -> str:
        operands = ", ".join(map(self.view, vector.operands))
        place = f" at {self.offsets[vector.home]}" if vector.home in self.offsets else ""
        if vector.live:
            operands += f" first {self.view(vector.live.count)} of {vector.live.row_size}"
        return f"{self.name(vector)} = {self.op(vector)} {operands} : i32[{vector.size}]{place}"

    def lines(self, step: Task) -> list[str]:
        """A vector with no place is in a register. Those that are fused into a loop stand inside its braces."""
        if not step.fused:
            return [self.definition(step.vector)]
        return ["fused {", *(f"  {self.definition(vector)}" for vector in (*step.fused, step.vector)), "}"]


def print_schedule(plan: Plan, target: str) -> str:
    printer, indent = _Printer(plan), "  "
    lines = [f"schedule {target} {{arena = {plan.arena.size} words}} {{"]
    for step in plan.schedule.steps:
        if isinstance(step.vector, kinds.Turn):
            lines.append(f"  for {printer.name(step.vector)} below {printer.view(step.vector.operands[0])} {{")
            indent = "    "
        elif isinstance(step.vector, kinds.LoopEnd):
            lines.append("  }")
            indent = "  "
        else:
            lines += [indent + line for line in printer.lines(step)]
    return "\n".join([*lines, "}\n"])
