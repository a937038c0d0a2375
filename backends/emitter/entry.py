"""The entry point: streams, the token loop and the sampler around one step. `Engine.bind` gives its meaning.

    icosa_run(constants, arena, states, inputs, outputs,
              streams, steps, forced, sampling, input_stride, output_stride)

The integers are 64 bits wide. A stride is the words from one step's records to the next step's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from icosa.backends.emitter import primitives
from icosa.backends.emitter.code import Code, Constants, Memory, Value, Variable
from icosa.backends.emitter.flat import Flattened
from icosa.backends.emitter.machine import Machine
from icosa.backends.emitter.maps import MapKernel
from icosa.backends.emitter.schedule import Schedule
from icosa.backends.emitter.step import StepEmitter
from icosa.backends.engine import RANDOM, Records, Sampling, next_random
from icosa.ir.graph import Node, Program
from icosa.ir.types import Array

ENTRY = "icosa_run"


@dataclass(frozen=True)
class Emitted:
    module: Any
    constants: bytes
    arena_size: int  # words


def run_counts(inputs: Array, outputs: Array, sampling: Sampling, forced: int) -> tuple[int, ...]:
    """The entry point's arguments after `streams`."""
    output_stride = outputs.size // len(outputs) if len(outputs) > 1 else 0
    return len(inputs) - bool(sampling), forced, sampling, inputs.size // len(inputs), output_stride


def _draw(machine: Machine, weights: Memory, size: int, random: Memory, token: Memory) -> None:
    code = machine.code
    total = machine.fold(size, lambda i, lanes: weights.load(i, lanes).resized(64), Value.__add__, code.constant(0, 64))
    with machine.once():
        draw, following = next_random([random.load(word) for word in range(4)])
        for word, value in enumerate(following):
            random.store(word, value)
        left, index = Variable(primitives.shift_and_add(total, draw, 32)), Variable(code.constant(-1, 64))
        with code.repeat() as again:
            index.advance(1)
            left.advance(-weights.load(index.value).resized(64))
            again.value = (left.value > -1) & (index.value < size - 1)
        token.store(0, index.value.resized(32))


def _sample(machine: Machine, records: Records, sampling: Value, state: Memory, output: Memory, row: Memory) -> None:
    assert records.language
    token, field = row + records.inputs.fields[records.language[0]].start, records.outputs.fields[records.language[1]]
    weights, size = output + field.start, field.stop - field.start
    with machine.code.when(sampling.equals(Sampling.GREEDY)):
        primitives.top_k(machine, weights, size, 1, lambda _, index: token.store(0, index))
    with machine.code.when(sampling.equals(Sampling.SEEDED)):
        _draw(machine, weights, size, state + records.states.fields[RANDOM].start, token)
    machine.barrier()


def emit_program(
    program: Program, make_machine: Callable[[Code], Machine], kernel: Callable[[Node], MapKernel], address_space: int
) -> Emitted:
    records, constants = Records.of(program), Constants()
    schedule = Schedule(program, Flattened(program, kernel), records)
    code = Code(ir.Module(), ENTRY, 5, [64] * 6, address_space)
    machine = make_machine(code)
    data, arena, states, inputs, outputs = code.pointers
    streams, steps, forced, sampling, input_stride, output_stride = code.integers
    arena = machine.arena(arena, schedule.arena_size)  # it starts with the stream's state

    def copy_state(source: Memory, target: Memory) -> None:
        machine.sweep(records.states.size, lambda i, lanes: target.store(i, source.load(i, lanes)))
        machine.barrier()

    with machine.streams(streams) as stream:
        saved = states + stream.times(records.states.size)
        copy_state(saved, arena)
        input_at, output_at = (Variable(stream.times(record.size)) for record in (records.inputs, records.outputs))
        with code.loop(steps) as step:
            row, output = inputs + input_at.advance(input_stride), outputs + output_at.advance(output_stride)
            memories = {"constants": data, "arena": arena, "states": arena, "inputs": row, "outputs": output}
            StepEmitter(machine, schedule, records, constants, memories).emit()
            if records.language:
                with code.when(step + 2 > forced):
                    _sample(machine, records, sampling, arena, output, row + input_stride)
        copy_state(arena, saved)
    code.finish()
    return Emitted(code.module, constants.content(), schedule.arena_size)
