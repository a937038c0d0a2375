"""Which inputs of an ONNX model are state. Inside icosa, state `X` is always fed by an output named `next_X`."""

from collections.abc import Container, Mapping

import onnx
from onnx import helper

from icosa.frontend.tensors import graph_inputs
from icosa.ir.errors import IcosaError
from icosa.ir.graph import next_name


def _check(graph: onnx.GraphProto, declared: Mapping[str, str]) -> None:
    inputs, outputs = [x.name for x in graph_inputs(graph)], [x.name for x in graph.output]
    used = {name for node in graph.node for name in node.output}.union(inputs, outputs)
    for state, following in declared.items():
        if state not in inputs:
            raise IcosaError(f"--state names {state}, which is no input: the model has {', '.join(inputs)}")
        if following not in outputs:
            raise IcosaError(f"--state names {following}, which is no output: the model has {', '.join(outputs)}")
        if list(declared.values()).count(following) > 1:
            raise IcosaError(f"--state gives the output {following} to two inputs")
        if following != next_name(state) and next_name(state) in used:
            raise IcosaError(f"--state feeds {state} from {following}, but the model has a {next_name(state)} too")


def declare_states(graph: onnx.GraphProto, declared: Mapping[str, str]) -> None:
    """Renames the output declared for each input `X` to `next_X`. If that leaves no result, it is one as well."""
    _check(graph, declared)
    outputs = {value.name: value for value in graph.output}
    has_results = not outputs.keys() <= {*declared.values()}
    for state, following in declared.items():
        if following == next_name(state):
            continue
        graph.node.append(helper.make_node("Identity", [following], [next_name(state)]))
        if has_results:
            outputs[following].name = next_name(state)
        else:
            graph.output.append(helper.make_value_info(next_name(state), outputs[following].type))


def state_inputs(graph: onnx.GraphProto, in_data: Container[str]) -> set[str]:
    """The inputs `X` for which there is an output `next_X`.

    A model with no other output may only predict a next value, as from `obs` to `next_obs`. It is taken to have no
    state if it has no other input either, or if the data gives those inputs.
    """
    inputs, outputs = {x.name for x in graph_inputs(graph)}, {x.name for x in graph.output}
    states = {name for name in inputs if next_name(name) in outputs}
    predicts = len(states) == len(outputs) and (states == inputs or all(name in in_data for name in states))
    return set() if predicts else states
