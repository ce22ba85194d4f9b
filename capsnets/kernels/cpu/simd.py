"""An explicit vector type for Numba, built on LLVM's portable vectors.

A `Stack(parts)` is `parts` registers of `LANES` floats. Each lane belongs to one image, so a stack of
1 is a number per image, a stack of 4 a matrix row, and a stack of 16 a whole pose. Arithmetic is
elementwise, and broadcasts scalars and stacks of 1. Numba's own vectoriser reaches half this speed.

Arrays are C-contiguous and are addressed by a prefix of their index.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

config: Any = numba.config
intrinsic: Any = extending.intrinsic  # callers leave out the first argument, which a type checker cannot know


def _native_lanes() -> int:
    features = config.CPU_FEATURES
    if features is None:
        try:
            features = binding.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot read the features of every Arm host
            features = ""
    return 16 if "+avx512f" in features else 8 if "+avx" in features else 4


LANES = _native_lanes()
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT, LANES)
_FUSABLE = ("contract", "nsz")  # allows multiply-add, but no reordering of sums

Vector = Any  # a Stack, as annotated in compiled functions


class Stack(types.Type):
    def __init__(self, parts: int) -> None:
        self.parts = parts
        super().__init__(f"Stack({parts})")


@register_model(Stack)
class _StackModel(models.PrimitiveModel):
    def __init__(self, manager: Any, stack: Stack) -> None:
        super().__init__(manager, stack, ir.ArrayType(_FLOATS, stack.parts))


def _shuffle(builder: Any, left: Any, right: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(_INT, len(picks)), picks))


def _splat(builder: Any, scalar: Any) -> Any:
    seed = builder.insert_element(_FLOATS(ir.Undefined), scalar, _INT(0))
    return _shuffle(builder, seed, seed, [0] * LANES)


def _split(builder: Any, stack: Any) -> list[Any]:
    return [builder.extract_value(stack, part) for part in range(stack.type.count)]


def _join(builder: Any, parts: list[Any]) -> Any:
    return cgutils.pack_array(builder, parts)


def _multiply_add(builder: Any, left: Any, right: Any, start: Any) -> Any:
    return builder.fadd(builder.fmul(left, right, flags=_FUSABLE), start, flags=_FUSABLE)


def _address(context: Any, builder: Any, signature: Any, args: Any, element: Any) -> Any:
    """A pointer to `element`s at args[0][args[1]]."""
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, args[0])
    index = [
        context.cast(builder, value, kind, types.intp)
        for value, kind in zip(cgutils.unpack_tuple(builder, args[1]), index_type, strict=True)
    ]
    offset = index[0]
    for axis, size in enumerate(cgutils.unpack_tuple(builder, array.shape)[1:], 1):
        constant_lanes = element is _FLOATS and axis == array_type.ndim - 1
        offset = builder.mul(offset, size.type(LANES) if constant_lanes else size)
        if axis < len(index):
            offset = builder.add(offset, index[axis])
    return builder.bitcast(builder.gep(array.data, [offset], inbounds=True), element.as_pointer())


def _elementwise(function: Any, arity: int, emit: Callable[..., Any]) -> None:
    """Teach Numba `function` on any mix of stacks and scalars; `emit` builds it for one register."""

    def result(*kinds: Any) -> Stack | None:
        sizes = {kind.parts for kind in kinds if isinstance(kind, Stack)}
        if sizes and len(sizes - {1}) < 2 and all(isinstance(kind, Stack | types.Number) for kind in kinds):
            return Stack(max(sizes))
        return None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts, operands = signature.return_type.parts, []
        for value, kind in zip(args, signature.args, strict=True):
            if isinstance(kind, Stack):
                operands.append(_split(builder, value) * (parts // kind.parts))
            else:
                operands.append([_splat(builder, context.cast(builder, value, kind, types.float32))] * parts)
        return _join(builder, [emit(builder, *registers) for registers in zip(*operands, strict=True)])

    if arity == 1:
        type_callable(function)(lambda context: lambda x: result(x))
        lower_builtin(function, Stack)(lower)
    else:
        type_callable(function)(lambda context: lambda x, y: result(x, y))
        for kinds in (Stack, Stack), (Stack, types.Number), (types.Number, Stack):
            lower_builtin(function, *kinds)(lower)


def _primitive(arity: int, emit: Callable[..., Any]) -> Any:
    def compiled_only(*operands: Vector) -> Vector:
        raise TypeError("vector primitives can be called only from compiled code")

    _elementwise(compiled_only, arity, emit)
    return compiled_only


def _arithmetic(instruction: str) -> Callable[..., Any]:
    return lambda builder, x, y: getattr(builder, instruction)(x, y, flags=_FUSABLE)


for _name, _instruction in ("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv"):
    _elementwise(getattr(operator, _name), 2, _arithmetic(_instruction))
    _elementwise(getattr(operator, f"i{_name}"), 2, _arithmetic(_instruction))
_elementwise(operator.neg, 1, lambda builder, x: builder.fneg(x, flags=_FUSABLE))


def _ints(value: int) -> Any:
    return ir.Constant(_INTS, [value] * LANES)


_ROUNDER = 1.5 * 2**23  # adding it leaves a float's nearest integer in the low bits
_ROOT_HALF_BITS = 0x3F3504F3


def _emit_round(builder: Any, x: Any) -> Any:
    rounder = ir.Constant(_FLOATS, [_ROUNDER] * LANES)
    return builder.fsub(builder.fadd(x, rounder), rounder)


def _emit_scale(builder: Any, x: Any, power: Any) -> Any:
    exponent = builder.shl(builder.fptosi(power, _INTS), _ints(23))
    return builder.bitcast(builder.add(builder.bitcast(x, _INTS), exponent), _FLOATS)


def _emit_exponent(builder: Any, x: Any) -> Any:
    bits = builder.sub(builder.bitcast(x, _INTS), _ints(_ROOT_HALF_BITS))
    return builder.sitofp(builder.ashr(bits, _ints(23)), _FLOATS)


def _emit_keep(builder: Any, x: Any, test: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", test, _FLOATS(None)), _FLOATS(None), x)


# A NaN in the first operand passes through `maximum`, so that a diverged run is seen to be one.
maximum = _primitive(2, lambda builder, x, y: builder.select(builder.fcmp_ordered("<", x, y), y, x))
nearest_integer = _primitive(1, _emit_round)
times_power_of_two = _primitive(2, _emit_scale)
exponent = _primitive(1, _emit_exponent)  # e such that x / 2^e lies in [sqrt(1/2), sqrt(2))
zero_where_negative = _primitive(2, _emit_keep)


@intrinsic(prefer_literal=True)
def full(typing: Any, value: Any, parts: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        register = _splat(builder, context.cast(builder, args[0], value, types.float32))
        return _join(builder, [register] * parts.literal_value)

    return Stack(parts.literal_value)(value, parts), emit


def _loader(element: Any) -> Any:
    @intrinsic(prefer_literal=True)
    def read(typing: Any, array: Any, index: Any, parts: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            start = _address(context, builder, signature, args, element)
            values = [builder.load(builder.gep(start, [_INT(i)]), align=4) for i in range(parts.literal_value)]
            return _join(builder, values if element is _FLOATS else [_splat(builder, x) for x in values])

        return Stack(parts.literal_value)(array, index, parts), emit

    return read


load = _loader(_FLOATS)  # consecutive registers, from an array whose last axis is the lanes
broadcast = _loader(_FLOAT)  # consecutive scalars, each copied to all lanes


@intrinsic
def store(typing: Any, array: Any, index: Any, stack: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        start = _address(context, builder, signature, args, _FLOATS)
        for part, register in enumerate(_split(builder, args[2])):
            builder.store(register, builder.gep(start, [_INT(part)]), align=4)

    return types.void(array, index, stack), emit


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_address(context, builder, signature, args, _FLOATS), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(hint, [address, _INT(0), _INT(2), _INT(1)])  # to be read, kept in the second level, and data

    return types.void(array, index), emit


@intrinsic
def total(typing: Any, stack: Any) -> Any:
    """The sum of a stack's parts."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts = _split(builder, args[0])
        while len(parts) > 1:
            parts = [builder.fadd(x, y, flags=_FUSABLE) for x, y in zip(parts[::2], parts[1::2], strict=True)]
        return _join(builder, parts)

    return Stack(1)(stack), emit


def _unzip(builder: Any, left: Any, right: Any) -> tuple[Any, Any]:
    evens = list(range(0, 2 * LANES, 2))
    return _shuffle(builder, left, right, evens), _shuffle(builder, left, right, [i + 1 for i in evens])


def _pair_sums(builder: Any, left: Any, right: Any, stage: int) -> Any:
    """Halves each register's lanes: twice within blocks of four, where shuffles are cheap, and then by whole blocks."""
    if stage < 2:
        firsts = [block + lane + side for block in range(0, LANES, 4) for side in (0, LANES) for lane in (0, 2)]
    else:
        firsts = [block + lane for block in range(0, 2 * LANES, 8) for lane in range(4)]
    seconds = [lane + (1 if stage < 2 else 4) for lane in firsts]
    return builder.fadd(_shuffle(builder, left, right, firsts), _shuffle(builder, left, right, seconds))


@intrinsic
def add_lane_sums(typing: Any, array: Any, index: Any, stack: Any) -> Any:
    """Add each part, summed over the images, to consecutive scalars. The parts are a multiple of `LANES`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        parts = _split(builder, args[2])
        for stage in range(LANES.bit_length() - 1):
            parts = [_pair_sums(builder, x, y, stage) for x, y in zip(parts[::2], parts[1::2], strict=True)]
        start = builder.bitcast(_address(context, builder, signature, args, _FLOAT), _FLOATS.as_pointer())
        for part, register in enumerate(parts):
            pointer = builder.gep(start, [_INT(part)])
            builder.store(builder.fadd(builder.load(pointer, align=4), register), pointer, align=4)

    return types.void(array, index, stack), emit


def _product(terms: Callable[[int, int], list[tuple[int, int]]]) -> Any:
    """`start` plus a product of four-column matrices; `terms(i, j)` lists the factors of entry (i, j)."""

    @intrinsic
    def product(typing: Any, left: Any, right: Any, start: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            a, b, result = (_split(builder, value) for value in args)
            steps = [
                (in_right, entry, in_left)
                for entry in range(len(result))
                for in_left, in_right in terms(entry // 4, entry % 4)
            ]
            for in_right, entry, in_left in sorted(steps):  # each right factor is used up, freeing its register
                result[entry] = _multiply_add(builder, a[in_left], b[in_right], result[entry])
            return _join(builder, result)

        return start(left, right, start), emit

    return product


add_ab = _product(lambda i, j: [(4 * i + m, 4 * m + j) for m in range(4)])
add_abt = _product(lambda i, j: [(4 * i + m, 4 * j + m) for m in range(4)])
add_outer = _product(lambda i, j: [(i, j)])


@intrinsic
def add_to_last_column(typing: Any, rows: Any, column: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts = _split(builder, args[0])
        for row, register in enumerate(_split(builder, args[1])):
            parts[4 * row + 3] = builder.fadd(parts[4 * row + 3], register, flags=_FUSABLE)
        return _join(builder, parts)

    return rows(rows, column), emit


@intrinsic
def transpose_tiles(typing: Any, stack: Any) -> Any:
    """Swap lanes and parts within each square tile of a stack of 16."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts, result = _split(builder, args[0]), []
        for first in range(0, 16, LANES):
            tile = parts[first : first + LANES]
            for _ in range(LANES.bit_length() - 1):
                pairs = [_unzip(builder, x, y) for x, y in zip(tile[::2], tile[1::2], strict=True)]
                tile = [evens for evens, _ in pairs] + [odds for _, odds in pairs]
            result += tile
        return _join(builder, result)

    return stack(stack), emit


def _image_pointers(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """Where each of 16 parts lies in a [batch, items, 16] array. Images past the last are the last again."""
    start = _address(context, builder, signature, args, _FLOAT)
    items = builder.extract_value(context.make_array(signature.args[0])(context, builder, args[0]).shape, 1)
    number, last, pointers = items.type, builder.sub(args[2], items.type(1)), []
    for part in range(16):
        lane = number(part % LANES)
        image = builder.select(builder.icmp_signed("<", lane, last), lane, last)
        offset = builder.add(builder.mul(builder.mul(image, items), number(16)), number(part - part % LANES))
        pointers.append(builder.bitcast(builder.gep(start, [offset]), _FLOATS.as_pointer()))
    return pointers


@intrinsic
def load_images(typing: Any, array: Any, index: Any, images: Any) -> Any:
    """One pose from each of `images` consecutive images, ready for `transpose_tiles`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointers = _image_pointers(context, builder, signature, args)
        return _join(builder, [builder.load(pointer, align=4) for pointer in pointers])

    return Stack(16)(array, index, types.intp), emit


@intrinsic
def store_images(typing: Any, array: Any, index: Any, images: Any, stack: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pairs = zip(_image_pointers(context, builder, signature, args), _split(builder, args[3]), strict=True)
        for pointer, register in reversed(list(pairs)):  # the last real image overwrites the spare lanes' values
            builder.store(register, pointer, align=4)

    return types.void(array, index, types.intp, stack), emit
