"""Memory access in a kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING

from solvers.cpu.jit.elements import ITEMSIZE, STORED_AS, narrow, widen
from solvers.cpu.jit.values import Int, Value, Vec

if TYPE_CHECKING:
    from solvers.cpu.jit.builder import Builder


class Pointer(Value):
    """An address of `dtype` elements. Loads widen to fp32 or int32, and stores round back.

    `p[i]` is the vector that starts at element `i`. Nothing needs to be aligned.
    """

    __slots__ = ("dtype",)

    def __init__(self, k: Builder, ref: str, dtype: str = "fp32") -> None:
        super().__init__(k, "ptr", ref)
        self.dtype = dtype

    def like(self, ref: str) -> Pointer:
        return Pointer(self.k, ref, self.dtype)

    def cast(self, dtype: str) -> Pointer:
        return Pointer(self.k, self.ref, dtype)

    def __add__(self, elements: Int | int) -> Pointer:
        offset = self.k.int(elements)
        return self.like(self.k.emit(f"getelementptr {STORED_AS[self.dtype]}, {self}, {offset}"))

    def plus_bytes(self, count: Int | int) -> Pointer:
        return (self.cast("int8") + count).cast(self.dtype)

    def __getitem__(self, index: Int | int) -> Vec:
        return (self + index).load()

    def __setitem__(self, index: Int | int, value: Vec) -> None:
        (self + index).store(value)

    def load(self, lanes: int | None = None) -> Vec:
        return widen(self.load_stored(lanes or self.k.lanes), self.dtype)

    def store(self, value: Vec) -> None:
        self._store_stored(narrow(value, self.dtype))

    def broadcast(self, index: Int | int = 0) -> Vec:
        """One element in every lane."""
        return (self + index).load(1).spread(self.k.lanes)

    def load_first(self, count: Int | int) -> Vec:
        """A vector whose first `count` lanes are read, 0 <= count <= lanes. The rest are zero."""
        return widen(self.load_stored_first(count, self.k.lanes), self.dtype)

    def load_stored(self, lanes: int) -> Vec:
        """Without widening."""
        type = f"<{lanes} x {STORED_AS[self.dtype]}>"
        return Vec(self.k, type, self.k.emit(f"load {type}, {self}, align {ITEMSIZE[self.dtype]}"))

    def load_stored_first(self, count: Int | int, lanes: int) -> Vec:
        k, zero = self.k, self.k.zero(self.dtype, lanes)
        mask = k.first_lanes(count, lanes)
        return Vec(k, zero.type, self._masked("load", zero.type, lanes, self, _unaligned(k), mask, zero))

    def store_first(self, value: Vec, count: Int | int) -> None:
        """Write the first `count` lanes, 0 <= count < lanes."""
        k, left = self.k, self.k.int(count)
        rest, target = narrow(value, self.dtype), self
        if k.isa.has_masks:
            self._masked("store", "void", k.lanes, rest, self, _unaligned(k), k.first_lanes(count))
            return
        # In pieces of halving width: AVX2's masked store is several times slower on AMD's processors.
        while (half := rest.lanes // 2) >= 1:
            low, high = rest.shuffle(range(half)), rest.shuffle(range(half, 2 * half))
            fits = left >= half
            with k.when(fits):
                target._store_stored(low)
            taken = k.select(fits, k.int(half), 0)
            rest, target, left = k.select(fits, high, low), target + taken, left - taken

    def prefetch(self, is_near: bool = True) -> None:
        """Ask for this line in the L1 cache, or else in L2. Any address will do: a prefetch never faults."""
        read, keep, data = (Value(self.k, "i32", flag) for flag in ("031" if is_near else "021"))
        self.k.intrinsic("prefetch.p0", "void", self, read, keep, data)

    def prefetch_to_write(self) -> None:
        """Also takes the line from the other cores that hold it, which a store would wait for."""
        self.k.intrinsic("prefetch.p0", "void", self, *(Value(self.k, "i32", flag) for flag in "131"))

    def word(self, index: Int | int = 0) -> Int:
        """The 64-bit integer at `index` words from here."""
        return Int(self.k, "i64", self.k.emit(f"load i64, {self.cast('word') + index}"))

    def pointer(self, index: Int | int = 0, dtype: str = "fp32") -> Pointer:
        """The address stored at `index` words from here."""
        return Pointer(self.k, self.k.emit(f"load ptr, {self.cast('word') + index}"), dtype)

    def set_word(self, index: Int | int, value: Int | Pointer | int) -> None:
        stored = value if isinstance(value, Pointer) else self.k.int(value)
        self.k.do(f"store {stored}, {self.cast('word') + index}")

    def atomic_word(self, index: Int | int) -> Int:
        address = self.cast("word") + index
        return Int(self.k, "i64", self.k.emit(f"load atomic i64, {address} seq_cst, align 8"))

    def atomic_update(self, operation: str, index: Int | int, value: Int | int) -> Int:
        """Apply `add`, `sub` or `xchg` to a word, and return what it held."""
        operands = f"{self.cast('word') + index}, {self.k.int(value)}"
        return Int(self.k, "i64", self.k.emit(f"atomicrmw {operation} {operands} seq_cst"))

    def _masked(self, access: str, result: str, lanes: int, *arguments: Value) -> str:
        suffix = "f32" if self.dtype == "fp32" else STORED_AS[self.dtype]
        return self.k.intrinsic(f"masked.{access}.v{lanes}{suffix}.p0", result, *arguments)

    def _store_stored(self, stored: Vec) -> None:
        self.k.do(f"store {stored}, {self}, align {ITEMSIZE[self.dtype]}")


def _unaligned(k: Builder) -> Value:
    """LLVM needs this argument of a masked access before version 22, and drops it from then on."""
    return Value(k, "i32", "1")
