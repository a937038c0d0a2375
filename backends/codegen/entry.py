"""The entry point: streams, the token loop, the float boundary and the sampler around one step.

    icosa_run(constants, arena, states, inputs, outputs, lengths, streams, mode, input_stride, output_stride)

`engine.Workload` gives the arguments' meaning. The integers are as wide as an address.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from icosa.backends.codegen import boundary, selection
from icosa.backends.codegen.code import Code, Isa, Memory, Value, Variable
from icosa.backends.codegen.machine import Machine
from icosa.backends.codegen.places import Plan
from icosa.backends.codegen.step import StepEmitter
from icosa.backends.runtime.engine import INVALID, RANDOM, UNDECIDED, Mode, next_random
from icosa.ir.ports import EXPONENT

ENTRY = "icosa_run"
POINTERS, INTEGERS = 6, 4


def entry_code(module: Any, isa: Isa, name: str = ENTRY) -> Code:
    return Code(module, isa, name, POINTERS, INTEGERS)


def _float_fields(emitter: StepEmitter, record: str) -> Iterator[tuple[Memory, Memory, int, int]]:
    """Each float port's values and exponents, with its rows and their size."""
    for name, port in getattr(emitter.records.interface, record).items():
        if port.is_float:
            span = getattr(emitter.records, record).fields[name + EXPONENT]
            rows = span.stop - span.start
            yield emitter.field(record, name), emitter.field(record, name + EXPONENT), rows, port.node.size // rows


def take_floats(emitter: StepEmitter, mode: Value) -> None:
    """Converts in place. This and `give_floats` leave the barrier after them to the caller."""
    for field in _float_fields(emitter, "inputs"):
        with emitter.code.when((mode & Mode.FLOAT_INPUTS).nonzero()):
            boundary.encode(emitter.machine, *field, emitter.field("states", INVALID))


def give_floats(emitter: StepEmitter, mode: Value) -> None:
    for field in _float_fields(emitter, "outputs"):
        with emitter.code.when((mode & Mode.FLOAT_OUTPUTS).nonzero()):
            boundary.decode(emitter.machine, *field)


def next_is_given(emitter: StepEmitter, mode: Value, following: Memory) -> Value:
    """Whether this step is inside a prompt, where nothing reads its outputs."""
    given = Variable(emitter.code.constant(0, 1))
    if emitter.records.interface.language:
        with emitter.code.when((mode & Mode.SAMPLING).nonzero()):
            given.value = following.load() > UNDECIDED
    return given.value


def sample(emitter: StepEmitter, mode: Value, following: Memory) -> None:
    """Chooses the token of the `following` inputs."""
    machine, code, language = emitter.machine, emitter.code, emitter.records.interface.language
    if not language:
        return
    weights, size = emitter.field("outputs", language[1].name), language[1].node.size
    with code.when((mode & Mode.GREEDY).nonzero()):
        exponents = emitter.field("outputs", language[1].name + EXPONENT)
        keys = weights.load if language[1].shares_exponents else partial(boundary.order_keys, weights, exponents)
        token = selection.first_largest(machine, keys, size)
        with machine.once():
            following.store(0, token)
    with code.when((mode & Mode.SEEDED).nonzero()):
        random = emitter.field("states", RANDOM)
        draw, state = next_random([random.load(word) for word in range(4)])
        token = selection.weighted_draw(machine, weights, size, draw)
        with machine.once():
            following.store(0, token)
            for word, value in enumerate(state):
                random.store(word, value)
    machine.barrier()


def emit_entry(
    machine: Machine, plan: Plan, make_emitter: Callable[..., StepEmitter] = StepEmitter, floats: bool = True
) -> None:
    """Fills the machine's function, which `entry_code` began. Without `floats`, those modes are left out."""
    code, records, schedule = machine.code, plan.records, plan.schedule
    data, arena, states, inputs, outputs, lengths = code.pointers
    streams, mode, input_stride, output_stride = code.integers
    with machine.streams(streams, arena, states, (plan.arena.size, records.states.size)) as (stream, work, state):
        input_at, output_at = (Variable(stream.times(record.size)) for record in (records.inputs, records.outputs))
        with code.loop(lengths.load(stream)):
            row, output = inputs + input_at.advance(input_stride), outputs + output_at.advance(output_stride)
            memories = {"constants": data, "arena": work, "states": state, "inputs": row, "outputs": output}
            emitter = make_emitter(machine, plan, memories)
            if floats:
                take_floats(emitter, mode)
                machine.barrier()
            emitter.emit(schedule.steps[: schedule.for_outputs.start])
            emitter.barrier()
            with code.when(next_is_given(emitter, mode, row + input_stride).equals(0)):
                emitter.emit(schedule.steps[schedule.for_outputs])
                emitter.barrier()
                sample(emitter, mode, row + input_stride)
                if floats:
                    give_floats(emitter, mode)
            machine.barrier()
            emitter.emit(schedule.steps[schedule.for_outputs.stop :])
            emitter.barrier()
    code.finish()
