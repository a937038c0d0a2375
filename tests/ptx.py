"""Interprets integer PTX, one thread block at a time, vectorised over threads.

It fails on an unknown opcode, an out-of-bounds or misaligned access, a read of unwritten memory, a race between two
barriers, and a barrier or shuffle that not every thread reaches.
"""

import operator
import re

import numpy as np

SIZES = {"8": 1, "16": 2, "32": 4, "64": 8}
REGISTER_TYPES = {"p": np.bool_, "rs": np.int16, "r": np.int32, "rd": np.int64}
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "min": np.minimum,
    "max": np.maximum,
}
UNARY = {"abs": np.abs, "neg": np.negative, "not": np.invert, "mov": lambda x: x}


class PtxError(AssertionError):
    pass


def numpy_type(name):
    if name == "pred":
        return np.dtype(bool)
    if name[0] not in "bsu":
        raise PtxError(f"unknown opcode: type {name}")
    return np.dtype(f"{'i' if name[0] == 's' else 'u'}{SIZES[name[1:]]}")


class Allocation:
    def __init__(self, start, size):
        self.start, self.size = start, size
        self.data, self.written = np.full(size + -size % 8, 0xA5, np.uint8), np.zeros(size, bool)
        self.reads, self.writes = [], []

    def check_races(self):
        """Since the last barrier, a byte that one thread wrote must not have been touched by another."""
        if self.writes:
            owner = np.full(self.size, -1)
            for accesses, writing in ((self.writes, True), (self.reads, False)):
                for offsets, threads, size in accesses:
                    touched = offsets[:, None] + np.arange(size)
                    before = owner[touched]
                    clash = ((before >= 0) & (before != threads[:, None])).any()
                    if writing:
                        owner[touched] = threads[:, None]
                        clash |= (owner[touched] != threads[:, None]).any()
                    if clash:
                        raise PtxError("race between two barriers")
        self.reads, self.writes = [], []


class Space:
    """Allocations with wide gaps between them."""

    def __init__(self, spacing):
        self.spacing, self.allocations, self.count = spacing, {}, 0

    def allocate(self, size):
        self.count += 1
        self.allocations[self.count] = Allocation(self.count * self.spacing, size)
        return self.count * self.spacing

    def find(self, addresses, size):
        allocation = self.allocations.get(int(addresses[0]) // self.spacing)
        offsets = addresses - (allocation.start if allocation else 0)
        if allocation is None or offsets.min() < 0 or offsets.max() + size > allocation.size:
            raise PtxError("out-of-bounds access")
        return allocation, offsets

    def access(self, addresses, threads, dtype, values=None):
        size = dtype.itemsize
        allocation, offsets = self.find(addresses, size)
        if (offsets & size - 1).any():
            raise PtxError("misaligned access")
        if values is None:
            if not (allocation.written[offsets].all() and allocation.written[offsets + size - 1].all()):
                raise PtxError("read of unwritten memory")
            allocation.reads.append((offsets, threads, size))
            return allocation.data.view(dtype)[offsets // size]
        allocation.writes.append((offsets, threads, size))
        allocation.written[offsets[:, None] + np.arange(size)] = True
        allocation.data.view(dtype)[offsets // size] = values
        return None


class Kernel:
    def __init__(self, text):
        text = re.sub(r"//.*", "", text)
        self.parameters = re.findall(r"\.param \.u64 [^,)]*?(\w+)\s*[,)]", text)
        self.shared = re.findall(r"\.shared \.align \d+ \.b8 (\w+)\[(\d*)\]", text)
        self.instructions, self.labels = [], {}
        body = text[text.index("{", text.index(".entry")) :]
        for statement in re.findall(r"[$\w]+:|[^\s;{}][^;]*;", body):
            if statement.endswith(":"):
                self.labels[statement[:-1]] = len(self.instructions)
            elif not statement.startswith("."):
                guard, opcode, rest = re.fullmatch(r"(?:@(!?%\w+)\s+)?([^\s;]+)\s*(.*);", statement, re.S).groups()
                self.instructions.append((guard, opcode.split("."), re.findall(r"\{[^}]*\}|[^,\s]+", rest)))

    def launch(self, memory, blocks, threads, shared_bytes, arguments):
        for block in range(blocks):
            Block(self, memory, block, blocks, threads, shared_bytes, arguments).run()


class Block:
    def __init__(self, kernel, memory, block, blocks, threads, shared_bytes, arguments):
        self.kernel, self.threads = kernel, np.arange(threads)
        self.spaces = {"global": memory, "shared": Space(1 << 20)}
        known = {name: self.spaces["shared"].allocate(int(size or shared_bytes)) for name, size in kernel.shared}
        known |= dict(zip(kernel.parameters, arguments, strict=True)) | {"%ctaid.x": block, "%nctaid.x": blocks}
        self.values = {name: np.full(threads, value, np.int64) for name, value in known.items()}
        self.values["%tid.x"] = self.threads
        self.active = None  # a mask, or None for every thread

    def get(self, operand, dtype):
        if operand not in self.values:
            value = 0x5A5A5A5A5A5A5A5A if operand[0] == "%" else int(operand, 0) % (1 << 64)
            self.values[operand] = np.full(len(self.threads), value, np.uint64)
        return self.values[operand].astype(dtype, copy=False)

    def put(self, register, value):
        dtype = REGISTER_TYPES[register[1:].rstrip("0123456789")]
        value = value.astype(dtype, copy=False)
        self.values[register] = (
            value if self.active is None else np.where(self.active, value, self.get(register, dtype))
        )

    def run(self):
        """Runs the threads that are furthest behind, until all wait at one barrier or have returned."""
        ready, waiting = {0: np.ones(len(self.threads), bool)}, {}
        stops = set(self.kernel.labels.values())

        def send(queue, position, mask):
            if mask.any():
                queue[position] = queue.get(position, False) | mask

        while ready or waiting:
            if not ready:
                position, mask = waiting.popitem()
                if waiting or not mask.all():
                    raise PtxError("divergent barrier")
                self.active = None
                self.execute(*self.kernel.instructions[position][1:])
                ready[position + 1] = mask
            position = min(ready)
            mask = ready.pop(position)
            self.active = None if mask.all() else mask
            while True:
                guard, opcode, operands = self.kernel.instructions[position]
                if opcode[0] == "bra":
                    taken = mask & (self.get(guard.lstrip("!"), bool) ^ (guard[0] == "!")) if guard else mask
                    send(ready, self.kernel.labels[operands[0]], taken)
                    send(ready, position + 1, mask & ~taken)
                elif guard:
                    raise PtxError(f"unknown opcode: guarded {opcode[0]}")
                elif opcode[0] in ("bar", "shfl"):
                    send(waiting, position, mask)
                elif opcode[0] != "ret":
                    self.execute(opcode, operands)
                    position += 1
                    if position not in stops:
                        continue
                    send(ready, position, mask)
                break
        self.op_bar()

    def execute(self, opcode, operands):
        name = opcode[0]
        if name == "bar":
            self.op_bar()
        elif name in BINARY or (name in UNARY and "{" not in operands[0] + operands[1]):
            dtype = numpy_type(opcode[-1])
            self.put(operands[0], (BINARY.get(name) or UNARY[name])(*(self.get(x, dtype) for x in operands[1:])))
        elif hasattr(self, f"op_{name}"):
            getattr(self, f"op_{name}")(opcode[1:-1], numpy_type(opcode[-1]), *operands)
        else:
            raise PtxError(f"unknown opcode {'.'.join(opcode)}")

    def op_bar(self):
        for space in self.spaces.values():
            for allocation in space.allocations.values():
                allocation.check_races()

    def op_mov(self, _, dtype, result, source):
        """Packs or unpacks a pair of registers."""
        half = np.dtype(f"u{dtype.itemsize // 2}")
        if result[0] == "{":
            for name, part in zip(
                result[1:-1].split(", "), self.get(source, dtype).view(half).reshape(-1, 2).T, strict=True
            ):
                if name[0] == "%":
                    self.put(name, part)
        else:
            self.put(result, np.stack([self.get(name, half) for name in source[1:-1].split(", ")], 1).view(dtype)[:, 0])

    def op_shl(self, _, dtype, result, x, count):
        self.put(result, self.get(x, dtype) << np.minimum(self.get(count, np.uint32), 64).astype(dtype))

    def op_shr(self, _, dtype, result, x, count):
        self.put(result, self.get(x, dtype) >> np.minimum(self.get(count, np.uint32), 64).astype(dtype))

    def op_shf(self, modes, dtype, result, low, high, count):
        count = self.get(count, np.uint64)
        count = count & 31 if modes[1] == "wrap" else np.minimum(count, 32)
        both = self.get(high, dtype).astype(np.uint64) << 32 | self.get(low, dtype)
        self.put(result, both << count >> 32 if modes[0] == "l" else both >> count)

    def op_bfe(self, _, dtype, result, x, start, length):
        bits, start, length = 8 * dtype.itemsize, int(start), int(length)
        self.put(result, self.get(x, dtype) << bits - start - length >> bits - length)

    def op_clz(self, _, dtype, result, x):
        self.put(result, 8 * dtype.itemsize - np.frexp(self.get(x, dtype))[1])

    def op_cvt(self, modes, dtype, result, x):
        (target,) = modes
        self.put(result, self.get(x, dtype).astype(numpy_type(target)))

    def op_setp(self, modes, dtype, result, a, b):
        (comparison,) = modes
        self.put(result, COMPARISONS[comparison](self.get(a, dtype), self.get(b, dtype)))

    def op_selp(self, _, dtype, result, a, b, condition):
        self.put(result, np.where(self.get(condition, bool), self.get(a, dtype), self.get(b, dtype)))

    def op_shfl(self, modes, dtype, result, x, distance, last, members):
        if modes != ["sync", "bfly"] or (int(last), int(members)) != (31, -1):
            raise PtxError("unknown opcode: shfl other than a whole warp's butterfly")
        self.put(result, self.get(x, dtype)[self.threads ^ int(distance)])

    def address(self, operand):
        base, _, offset = operand.strip("[]").partition("+")
        threads = self.threads if self.active is None else self.threads[self.active]
        return self.get(base, np.int64)[threads] + int(offset or 0), threads

    def op_ld(self, modes, dtype, result, operand):
        (space,) = modes
        addresses, threads = self.address(operand)
        values = np.zeros(len(self.threads), dtype)
        values[threads] = addresses if space == "param" else self.spaces[space].access(addresses, threads, dtype)
        self.put(result, values)

    def op_st(self, modes, dtype, operand, value):
        (space,) = modes
        addresses, threads = self.address(operand)
        self.spaces[space].access(addresses, threads, dtype, self.get(value, dtype)[threads])
