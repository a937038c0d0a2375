"""A program as one object file with a C interface. `c_header.py` declares that interface and says what it does."""

from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from icosa.backends import targets
from icosa.backends.codegen.code import ALIGNMENT, LINE_WORDS, Code, Memory, Operand, Value, Variable
from icosa.backends.codegen.entry import ENTRY, emit_entry, entry_code
from icosa.backends.codegen.places import Plan
from icosa.backends.runtime.engine import RANDOM, UNDECIDED, Mode, seeded_state
from icosa.ir.errors import IcosaError
from icosa.ir.graph import Program
from icosa.ir.types import Bounds

_CONSTANTS = "icosa_constants"
_MOST_BYTES = 1 << 31  # code reaches its constants by 32-bit offsets


def _quoted(content: memoryview) -> str:
    """Bytes as an LLVM string. llvmlite would spell them one at a time."""
    escapes = np.array([f"\\{byte:02X}" for byte in range(256)], "S3")
    return f'"{escapes[np.frombuffer(content, np.uint8)].tobytes().decode()}"'


@dataclass(frozen=True)
class _Interface:
    """Working memory is the arena, brought to a cache line, then a step count and the outputs of `generate`."""

    module: ir.Module
    target: targets.Target
    plan: Plan
    name: str

    @property
    def work_words(self) -> int:
        outputs = self.plan.records.outputs.size * bool(self.plan.records.interface.language)
        return self.plan.arena.size + outputs + 1 + LINE_WORDS

    def _function(self, verb: str, pointers: int, integers: int, returns: bool = True) -> Code:
        return Code(self.module, self.target.isa, f"{self.name}_{verb}", pointers, integers, returns)

    def _run(
        self, state: Memory, work: Memory, inputs: Memory, outputs: Memory | None, steps: Value, mode: Operand
    ) -> None:
        code = state.code
        address = Value(code, code.builder.ptrtoint(work.raw, ir.IntType(code.isa.address_bits)))
        arena = (work.of(8) + (-address & (ALIGNMENT - 1))).of(32)
        lengths = work + (self.work_words - 1)
        lengths.store(0, steps.resized(32))
        data = Memory(code, code.builder.bitcast(self.module.globals[_CONSTANTS], ir.PointerType()))
        pointers = data, arena, state, inputs, outputs or arena + self.plan.arena.size, lengths
        code.call(ENTRY, None, *pointers, *map(code.index, (1, mode, self.plan.records.inputs.size, 0)))

    @staticmethod
    def _check(valid: Variable, values: Memory, count: Operand, bounds: Bounds) -> None:
        """Clears `valid` if any of `count` values is out of bounds."""
        with values.code.when(valid.value), values.code.loop(count) as position:
            value = values.load(position)
            valid.value = valid.value & value.maximum(bounds[0]).minimum(bounds[1]).equals(value)

    def emit_init(self) -> None:
        code, record = self._function("init", 1, 1, returns=False), self.plan.records.states
        (state,), (seed,) = code.pointers, code.integers
        with code.loop(record.size) as position:
            state.store(position, code.constant(0))
        halves = seed.resized(32), seed.resized(64, signed=False).logical_shift(32).resized(32)
        for word, value in enumerate(seeded_state(*halves, lambda x: x if isinstance(x, Value) else code.constant(x))):
            state.store(record.fields[RANDOM].start + word, value)
        code.finish()

    def emit_step(self, ranges: dict[str, Bounds]) -> None:
        code = self._function("step", 4, 0)
        (state, work, inputs, outputs), valid = code.pointers, Variable(code.constant(1, 1))
        for name, span in self.plan.records.inputs.fields.items():
            self._check(valid, inputs + span.start, span.stop - span.start, ranges[name])
        with code.when(valid.value):
            self._run(state, work, inputs, outputs, code.constant(1), 0)
        code.finish(valid.value.resized(32) - 1)

    def emit_generate(self, vocabulary: Bounds) -> None:
        code = self._function("generate", 3, 3)
        (state, work, tokens), (given, count, sampled) = code.pointers, code.integers
        fits = (given | count).logical_shift(28).equals(0) & given.nonzero()
        valid = Variable(fits if self.plan.records.interface.gives_weights else fits & sampled.equals(0))
        self._check(valid, tokens, given, vocabulary)
        with code.when(valid.value):
            with code.loop(given + count, 1, given) as position:
                tokens.store(position, code.constant(UNDECIDED))
            self._run(
                state,
                work,
                tokens,
                None,
                given + count - 1,
                sampled.nonzero().choose(code.index(Mode.SEEDED), Mode.GREEDY),
            )
        code.finish(valid.value.resized(32) - 1)


def to_object(program: Program, target: targets.Target, name: str, note: str) -> tuple[bytes, int]:
    """The ELF file, whose comment section holds `note`, and the words of working memory that it needs."""
    module, plan = ir.Module(), targets.planned(program, target)
    entry, interface = entry_code(module, target.isa), _Interface(module, target, plan, name)
    entry.function.linkage = "internal"
    emit_entry(target.machine(entry), plan, floats=False)
    if len(content := plan.constants.content()) >= _MOST_BYTES:
        raise IcosaError(f"the model's {len(content):,} bytes of weights are too many for one object file")
    declared = ir.GlobalVariable(module, ir.IntType(8), _CONSTANTS)
    interface.emit_init()
    interface.emit_step({x.name: x.bounds for x in program.inputs})
    if language := plan.records.interface.language:
        interface.emit_generate(language[0].node.bounds)
    module.add_named_metadata("llvm.ident", [note])
    defined = f"@{_CONSTANTS} = internal constant [{len(content)} x i8] c{_quoted(content)}, align {ALIGNMENT}"
    return target.generate(str(module).replace(str(declared), defined), exported=True), interface.work_words
