"""A range coder in Python's integers. Symbol s has the share from `sums[s]` to `sums[s + 1]` of `sums[-1]`."""

import numpy as np

BYTES = 12  # of the range, which never falls below 2^88: far above any total, so rounding wastes nothing
BITS = 8 * BYTES
NARROWEST = 1 << (BITS - 8)


class Encoder:
    def __init__(self) -> None:
        self.code, self.low, self.range = bytearray(), 0, 1 << BITS

    def _raise_low(self, amount: int) -> None:
        carry, self.low = divmod(self.low + amount, 1 << BITS)
        place = len(self.code)
        while carry:
            place -= 1
            carry, self.code[place] = divmod(self.code[place] + 1, 256)

    def write(self, sums: np.ndarray, symbol: int) -> None:
        unit = self.range // int(sums[-1])
        self._raise_low(unit * int(sums[symbol]))
        self.range = unit * int(sums[symbol + 1] - sums[symbol])
        while self.range < NARROWEST:
            byte, rest = divmod(self.low, NARROWEST)
            self.code.append(byte)
            self.low, self.range = rest << 8, self.range << 8

    def finish(self) -> bytes:
        """Adds the one byte that lands inside the range when zeros follow it."""
        self._raise_low(NARROWEST - 1)
        return bytes([*self.code, self.low // NARROWEST])


class Decoder:
    def __init__(self, code: bytes) -> None:
        self.code, self.place, self.range = code + bytes(BYTES - 1), BYTES, 1 << BITS
        self.offset = int.from_bytes(self.code[:BYTES])  # of the code, above the range's low end

    def read(self, sums: np.ndarray) -> int:
        unit = self.range // int(sums[-1])
        symbol = int(np.searchsorted(sums[:-1], self.offset // unit, "right")) - 1
        self.offset -= unit * int(sums[symbol])
        self.range = unit * int(sums[symbol + 1] - sums[symbol])
        while self.range < NARROWEST:
            if self.place >= len(self.code) or self.offset >= self.range:
                raise ValueError("this file is damaged: its code ends too soon")
            self.offset, self.range = (self.offset << 8) | self.code[self.place], self.range << 8
            self.place += 1
        return symbol
