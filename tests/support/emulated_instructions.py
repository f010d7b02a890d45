"""Instructions that this processor may lack, in plain IR, as their makers' manuals define them.

They replace the intrinsics one for one, so a kernel's packing, loops and tile configuration run unchanged.
"""

from solvers.cpu.jit.builder import Builder
from solvers.cpu.jit.elements import _fp32_to_bf16

TILE_WORDS = 256


def terms(words, count, signed=True):
    """Each lane's 2 bf16 or 4 bytes, widened."""
    words = words.convert(
        "bitcast",
        "i32",
        words.lanes // (2 if words.element == "bfloat" else 4 if words.element == "i8" else 1),
    )
    if count == 2:
        return [
            half.convert("bitcast", "float")
            for half in (words.binary("shl", 16), words.binary("and", -65536))
        ]
    return [words.binary("shl", 24 - 8 * i).binary("ashr" if signed else "lshr", 24) for i in range(4)]


def dot(total, left, right, left_is_signed=True):
    count = 2 if total.is_float else 4
    for a, b in zip(terms(left, count, left_is_signed), terms(right, count), strict=True):
        total += a * b
    return total


def pair_dot(total, left, right):
    for shift in (16, 0):
        a, b = (words.binary("shl", shift).binary("ashr", 16) for words in (left, right))
        total += a * b
    return total


class Tiles:
    """The tile registers of one function. A shape that hardware would fault on traps."""

    def __init__(self, k):
        self.k, self.config, self.data = k, k.stack(64, "int8"), k.stack(8 * TILE_WORDS, "int32")

    def rows(self, tile):
        return (self.config + (48 + tile)).load(1).as_int()

    def words(self, tile):
        return (self.config + (16 + 2 * tile)).load(1).as_int() // 4

    def require(self, condition):
        with self.k.when(~condition):
            self.k.call_c("@llvm.trap", "void")
        self.k.declarations.add("declare void @llvm.trap()")

    def ldtilecfg(self, config):
        for word in range(8):
            self.config.set_word(word, config.word(word))
        self.require(self.k.equal(config.word(0), 1))
        for tile in range(8):
            for side in (self.rows(tile), self.words(tile)):
                self.require((side >= 1) & (side <= 16))

    def tilerelease(self):
        self.config.set_word(6, 0)

    def tilezero(self, tile):
        with self.k.loop(TILE_WORDS, step=16) as at:
            self.data[tile * TILE_WORDS + at] = self.k.zero("int32")

    def tileloadd64(self, tile, start, stride):
        self.tilezero(tile)
        with self.k.loop(self.rows(tile)) as row:
            words = start.plus_bytes(row * stride).cast("int32").load_first(self.words(tile))
            self.data[tile * TILE_WORDS + 16 * row] = words

    tileloaddt164 = tileloadd64

    def tilestored64(self, tile, start, stride):
        self.require(self.k.equal(self.words(tile), 16))
        with self.k.loop(self.rows(tile)) as row:
            start.plus_bytes(row * stride).cast("int32").store(self.data[tile * TILE_WORDS + 16 * row])

    def tdpbssd(self, c, a, b, sums="int32"):
        k = self.k
        for left, right in (
            (self.rows(c), self.rows(a)),
            (self.words(a), self.rows(b)),
            (self.words(c), self.words(b)),
        ):
            self.require(k.equal(left, right))
        with k.loop(self.rows(c)) as row, k.loop(self.words(a)) as d:
            total = self.data.cast(sums) + (c * TILE_WORDS + 16 * row)
            left = self.data.broadcast(a * TILE_WORDS + 16 * row + d)
            total.store(dot(total.load(), left, self.data[b * TILE_WORDS + 16 * d]))

    def tdpbf16ps(self, c, a, b):
        self.tdpbssd(c, a, b, "fp32")


VECTOR_INSTRUCTIONS = {
    "x86.avx512bf16.dpbf16ps.512": dot,
    "x86.avx512bf16.cvtneps2bf16.512": lambda x: (
        _fp32_to_bf16(x).convert("trunc", "i16").convert("bitcast", "bfloat")
    ),
    "x86.avx512bf16.cvtne2ps2bf16.512": lambda high, low: (
        _fp32_to_bf16(low.shuffle(range(32), high)).convert("trunc", "i16").convert("bitcast", "bfloat")
    ),
    **dict.fromkeys(["x86.avx512.vpdpbusd.256", "x86.avx512.vpdpbusd.512"], lambda *each: dot(*each, False)),
    **dict.fromkeys(["x86.avx512.vpdpwssd.256", "x86.avx512.vpdpwssd.512"], pair_dot),
    "aarch64.neon.sdot.v4i32.v16i8": dot,
    "aarch64.neon.bfdot.v4f32.v8bf16": dot,
}


class EmulatingBuilder(Builder):
    tiles = None

    def intrinsic(self, name, result, *arguments):
        if name in VECTOR_INSTRUCTIONS:
            return VECTOR_INSTRUCTIONS[name](*arguments).ref
        if not hasattr(Tiles, name.removeprefix("x86.")):
            return super().intrinsic(name, result, *arguments)
        self.tiles = self.tiles or Tiles(self)
        values = (int(each.ref) if each.type == "i8" else each for each in arguments)
        getattr(self.tiles, name.removeprefix("x86."))(*values)
        return ""

    def finish(self, name):
        self.features.clear()
        return super().finish(name)
