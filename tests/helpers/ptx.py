"""Interprets integer PTX, one thread block at a time, vectorised over threads.

It fails on an unknown opcode, an out-of-bounds or misaligned access, a read of unwritten memory, a race between two
barriers or between two blocks, and a barrier or warp operation that not every thread reaches. It also counts what a
GPU's speed depends on: passes over shared memory's banks, and 32-byte sectors of global memory.
"""

import operator
import re
from itertools import product

import numpy as np

WARP, ATOMIC = 32, -2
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


class Accesses:
    """Who touched an allocation's bytes. Atomic adds all count as one owner."""

    def __init__(self):
        self.reads, self.writes = [], []

    def check(self, what):
        """A byte that one owner wrote must not have been touched by another."""
        if self.writes:
            owner = np.full(max(offsets.max() + size for offsets, _, size in self.writes + self.reads), -1, np.int32)
            for accesses, writing in ((self.writes, True), (self.reads, False)):
                for offsets, owners, size in accesses:
                    touched = offsets[:, None] + np.arange(size)
                    before = owner[touched]
                    clash = ((before != -1) & (before != owners[:, None])).any()
                    if writing:
                        owner[touched] = owners[:, None]
                        clash |= (owner[touched] != owners[:, None]).any()
                    if clash:
                        raise PtxError(f"race between two {what}")
        self.reads, self.writes = [], []


class Allocation:
    def __init__(self, start, size):
        self.start, self.size = start, size
        self.data, self.written = np.full(size + -size % 8, 0xA5, np.uint8), np.zeros(size, bool)
        self.by_threads, self.by_blocks = Accesses(), Accesses()


class Space:
    """Allocations with wide gaps between them."""

    def __init__(self, spacing):
        self.spacing, self.allocations, self.count = spacing, {}, 0
        self.block = None  # that is running, if there are several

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

    def access(self, addresses, threads, dtype, count, values=None, atomic=False):
        """Of `count` adjacent values for each thread."""
        size = dtype.itemsize * count
        allocation, offsets = self.find(addresses, size)
        if (offsets & size - 1).any():
            raise PtxError("misaligned access")
        for log, owners in ((allocation.by_threads, threads), (allocation.by_blocks, self.block)):
            if owners is not None:
                entry = offsets, np.broadcast_to(ATOMIC if atomic else owners, offsets.shape), size
                (log.reads if values is None else log.writes).append(entry)
        data, places = allocation.data.view(dtype), offsets[:, None] // dtype.itemsize + np.arange(count)
        if values is None or atomic:
            if not (allocation.written[offsets].all() and allocation.written[offsets + size - 1].all()):
                raise PtxError("read of unwritten memory")
            return np.add.at(data, places, values) if atomic else data[places]
        allocation.written[offsets[:, None] + np.arange(size)] = True
        data[places] = values
        return None


def bank_passes(addresses, threads, size):
    """The passes that shared memory takes, and the fewest that it could. Each serves 128 bytes of a warp's accesses."""
    size = max(size, 4)
    crews = threads // (128 // size)
    units = np.unique(crews << 32 | addresses // size)
    banks, loads = np.unique((units >> 32) << 8 | units % (128 // size), return_counts=True)
    starts = np.unique(banks >> 8, return_index=True)[1]
    return int(np.maximum.reduceat(loads, starts).sum()), len(starts)


class Kernel:
    def __init__(self, text, name, multiplier=False):
        text = re.sub(r"//.*", "", text)
        self.multiplier, self.counts = multiplier, None  # counts: a Counter to add to
        outside, _, text = text.partition(f".entry {name}(")
        text = text.partition(".entry")[0]
        self.parameters = re.findall(r"\.param \.u64 [^,)]*?(\w+)\s*[,)]", text)
        self.shared = re.findall(r"\.shared \.align \d+ \.b8 (\w+)\[(\d*)\]", outside.partition(".entry")[0] + text)
        self.threads = int(next(iter(re.findall(r"\.maxntid (\d+)", text)), 0))
        self.instructions, self.labels = [], {}
        for statement in re.findall(r"[$\w]+:|[^\s;{}][^;]*;", text[text.index("{") :]):
            if statement.endswith(":"):
                self.labels[statement[:-1]] = len(self.instructions)
            elif not statement.startswith("."):
                guard, opcode, rest = re.fullmatch(r"(?:@(!?%\w+)\s+)?([^\s;]+)\s*(.*);", statement, re.S).groups()
                self.instructions.append((guard, opcode.split("."), re.findall(r"\{[^}]*\}|[^,\s]+", rest)))

    def launch(self, memory, grid, threads, shared_bytes, arguments):
        for number, place in enumerate(product(*map(range, grid))):
            memory.block = number if grid != (1, 1, 1) else None
            Block(self, memory, place, grid, threads, shared_bytes, arguments).run()
        for allocation in memory.allocations.values():
            allocation.by_blocks.check("blocks")


class Block:
    def __init__(self, kernel, memory, place, grid, threads, shared_bytes, arguments):
        self.kernel, self.threads = kernel, np.arange(threads)
        self.spaces = {"global": memory, "shared": Space(1 << 20)}
        known = {name: self.spaces["shared"].allocate(int(size or shared_bytes)) for name, size in kernel.shared}
        known |= dict(zip(kernel.parameters, arguments, strict=True))
        for axis, number, count in zip("xyz", place, grid, strict=True):
            known |= {f"%ctaid.{axis}": number, f"%nctaid.{axis}": count}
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
                elif opcode[0] == "bar":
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
        elif hasattr(self, f"op_{name}") and (self.kernel.multiplier or name not in ("mul", "mad")):
            getattr(self, f"op_{name}")(opcode[1:-1], numpy_type(opcode[-1]), *operands)
        else:
            raise PtxError(f"unknown opcode {'.'.join(opcode)}")

    def op_bar(self):
        for space in self.spaces.values():
            for allocation in space.allocations.values():
                allocation.by_threads.check("barriers")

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

    def op_popc(self, _, dtype, result, x):
        self.put(result, np.bitwise_count(self.get(x, dtype)))

    def op_prmt(self, _, dtype, result, a, b, selector):
        choices = np.stack([self.get(x, np.uint32) for x in (a, b)], 1).view(np.int8)
        nibbles = int(selector.rstrip("U"), 0) >> 4 * np.arange(4) & 15
        self.put(
            result,
            np.ascontiguousarray(choices[:, nibbles & 7] >> (7 * (nibbles >> 3)).astype(np.int8)).view(dtype)[:, 0],
        )

    def op_mul(self, modes, dtype, result, a, b, addend="0"):
        assert modes in (["wide"], ["lo"])
        self.put(
            result,
            self.get(a, dtype).astype(np.int64) * self.get(b, dtype).astype(np.int64) + self.get(addend, np.int64),
        )

    op_mad = op_mul

    def by_warp(self, members, x, dtype):
        """An operand as `[warps, 32]`. A warp must take part whole, or not at all."""
        present = np.ones((1, WARP), bool) if self.active is None else self.active.reshape(-1, WARP)
        if (self.get(members, np.int32)[self.active] != -1).any() or (present != present[:, :1]).any():
            raise PtxError("divergent warp")
        return self.get(x, dtype).reshape(-1, WARP)

    def op_shfl(self, modes, dtype, result, x, distance, last, members):
        if modes != ["sync", "bfly"] or (self.get(last, np.int32)[self.active] != WARP - 1).any():
            raise PtxError("unknown opcode: shfl other than a whole warp's butterfly")
        self.put(result, self.by_warp(members, x, dtype)[:, np.arange(WARP) ^ int(distance)].ravel())

    def op_redux(self, modes, dtype, result, x, members):
        self.put(result, BINARY[modes[1]].reduce(self.by_warp(members, x, dtype), 1).repeat(WARP))

    def op_vote(self, modes, dtype, result, x, members):
        assert modes == ["sync", "ballot"]
        self.put(result, np.packbits(self.by_warp(members, x, bool), 1, "little").view(dtype).repeat(WARP))

    def access(self, modes, dtype, operand, registers, storing=False, atomic=False):
        (space,) = {"global", "shared", "param"}.intersection(modes)
        if set(modes) - {space, "v2", "v4", "add", "relaxed", "sys", "gpu", "nc"}:
            raise PtxError(f"unknown opcode: an access with {modes}")
        base, _, offset = operand.strip("[]").partition("+")
        threads = self.threads if self.active is None else self.threads[self.active]
        addresses, names = self.get(base, np.int64)[threads] + int(offset or 0), registers.strip("{}").split(", ")
        if self.kernel.counts is not None and space != "param":
            self.count(
                space,
                addresses,
                threads,
                dtype.itemsize * len(names),
                "atomic" if atomic else "store" if storing else "load",
            )
        values = np.stack([self.get(name, dtype)[threads] for name in names], 1) if storing else None
        found = (
            addresses[:, None]
            if space == "param"
            else self.spaces[space].access(addresses, threads, dtype, len(names), values, atomic)
        )
        for name, column in zip(names, () if storing else found.T, strict=False):
            loaded = np.zeros(len(self.threads), dtype)
            loaded[threads] = column
            if name != "_":
                self.put(name, loaded)

    def count(self, space, addresses, threads, size, kind):
        if space == "shared":
            cost, least = bank_passes(addresses, threads, size)
        else:
            warps = threads // WARP << 48
            cost = len(np.unique(warps | addresses >> 5))
            least = int((-(-np.unique(np.unique(warps | addresses) >> 48, return_counts=True)[1] * size // 32)).sum())
        self.kernel.counts.update({(space, kind, size, "cost"): cost, (space, kind, size, "least"): least})

    def op_ld(self, modes, dtype, result, operand):
        self.access(modes, dtype, operand, result)

    def op_st(self, modes, dtype, operand, value):
        self.access(modes, dtype, operand, value, storing=True)

    def op_atom(self, modes, dtype, _unused, operand, value):
        assert "add" in modes
        self.access(modes, dtype, operand, value, storing=True, atomic=True)
