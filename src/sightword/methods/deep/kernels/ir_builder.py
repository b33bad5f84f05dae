"""An embedded language that emits SIMD loops as LLVM IR through Python's operators.

Code that uses it computes nothing. Each operator, and each `for` over `Function.range`, emits its
instructions once. An `ir_value` is the underlying llvmlite object.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir

LANE_COUNT = 16  # elements per vector; LLVM splits vectors for narrower registers
FLOAT32, INT8, INT32, INT64 = ir.FloatType(), ir.IntType(8), ir.IntType(32), ir.IntType(64)
POINTER = ir.PointerType()

type Operand = Value | float


def _make_operator(integer_opcode: Any, float_opcode: Any) -> Callable[[Value, Operand], Value]:
    """Return a binary operator that calls the `ir.IRBuilder` method for its operands' type."""

    def emit_instruction(value: Value, other: Operand) -> Value:
        opcode = float_opcode if value.element_type == FLOAT32 else integer_opcode
        operands = value._broadcast_operands(other)
        return value._wrap(getattr(value.function.builder, opcode)(*operands))

    return emit_instruction


class Value:
    """A scalar or a vector. In an operation with a vector, a scalar is broadcast to all lanes."""

    __add__ = _make_operator("add", "fadd")
    __sub__ = _make_operator("sub", "fsub")
    __mul__ = _make_operator("mul", "fmul")
    __truediv__ = _make_operator(None, "fdiv")
    __floordiv__ = _make_operator("udiv", None)
    __mod__ = _make_operator("urem", None)
    __lshift__ = _make_operator("shl", None)
    __or__ = _make_operator("or_", None)
    __and__ = _make_operator("and_", None)

    def __init__(self, function: Function, ir_value: Any) -> None:
        self.function, self.ir_value = function, ir_value

    @property
    def is_vector(self) -> bool:
        """Whether the value has `LANE_COUNT` lanes."""
        return isinstance(self.ir_value.type, ir.VectorType)

    @property
    def element_type(self) -> Any:
        """The LLVM type of one lane, or of the scalar."""
        return self.ir_value.type.element if self.is_vector else self.ir_value.type

    def __neg__(self) -> Value:
        return self * -1

    def reciprocal(self) -> Value:
        """Emit `1 / self`."""
        return self.function.to_value(1.0, FLOAT32) / self

    def fma(self, factor: Operand, addend: Operand) -> Value:
        """Emit the fused multiply-add `self * factor + addend`."""
        return self.call_intrinsic("fma", factor, addend)

    def maximum(self, other: Operand) -> Value:
        """Emit the lane-wise maximum."""
        return self._emit_select(other, ">")

    def minimum(self, other: Operand) -> Value:
        """Emit the lane-wise minimum."""
        return self._emit_select(other, "<")

    def call_intrinsic(self, intrinsic: str, *others: Operand) -> Value:
        """Emit a call to an LLVM float32 intrinsic, such as "sqrt"."""
        operands = self._broadcast_operands(*others)
        ir_type = operands[0].type
        prefix = f"v{LANE_COUNT}" if isinstance(ir_type, ir.VectorType) else ""
        return self._wrap(self.function.call(f"llvm.{intrinsic}.{prefix}f32", ir_type, operands))

    def cast(self, instruction: str, element_type: Any) -> Value:
        """Emit an LLVM conversion, such as "trunc" or "bitcast"."""
        ir_type = ir.VectorType(element_type, LANE_COUNT) if self.is_vector else element_type
        return self._wrap(getattr(self.function.builder, instruction)(self.ir_value, ir_type))

    def to_float(self) -> Value:
        """Emit the conversion of signed integers to float32."""
        return self.cast("sitofp", FLOAT32)

    def round_to_int(self) -> Value:
        """Emit the rounding of a float32 vector to the nearest int32."""
        name = f"llvm.lrint.v{LANE_COUNT}i32.v{LANE_COUNT}f32"
        ir_type = ir.VectorType(INT32, LANE_COUNT)
        return self._wrap(self.function.call(name, ir_type, [self.ir_value]))

    def splat(self) -> Value:
        """Emit a vector with this scalar in every lane."""
        zeros = ir.VectorType(self.element_type, LANE_COUNT)(None)
        vector = self.function.builder.insert_element(zeros, self.ir_value, INT32(0))
        return self._wrap(self.function.shuffle(vector, vector, [0] * LANE_COUNT))

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Emit a butterfly reduction to a scalar, whose order is the same on every CPU."""
        result, stride = self, LANE_COUNT
        while stride := stride // 2:
            lanes = [lane ^ stride for lane in range(LANE_COUNT)]
            swapped = self.function.shuffle(result.ir_value, result.ir_value, lanes)
            result = combine(result, self._wrap(swapped))
        return self._wrap(self.function.builder.extract_element(result.ir_value, INT32(0)))

    def _wrap(self, ir_value: Any) -> Value:
        return Value(self.function, ir_value)

    def _broadcast_operands(self, *others: Operand) -> list[Any]:
        values = [self, *(self.function.to_value(other, self.element_type) for other in others)]
        if any(value.is_vector for value in values):
            values = [value if value.is_vector else value.splat() for value in values]
        return [value.ir_value for value in values]

    def _emit_select(self, other: Operand, predicate: str) -> Value:
        builder, operands = self.function.builder, self._broadcast_operands(other)
        compare = builder.fcmp_ordered if self.element_type == FLOAT32 else builder.icmp_signed
        return self._wrap(builder.select(compare(predicate, *operands), *operands))


class Pointer:
    """A typed pointer. As in C, offsets and indices count elements."""

    def __init__(self, function: Function, ir_value: Any, element_type: Any) -> None:
        self.function, self.ir_value, self.element_type = function, ir_value, element_type

    def __add__(self, offset: Operand) -> Pointer:
        index = self.function.to_value(offset).ir_value
        address = self.function.builder.gep(self.ir_value, [index], source_etype=self.element_type)
        return Pointer(self.function, address, self.element_type)

    def __getitem__(self, index: Operand) -> Value:
        return self._load(index, self.element_type)

    def __setitem__(self, index: Operand, value: Operand) -> None:
        """Emit a store of a scalar at `index`, or of a vector that starts there."""
        ir_value = self.function.to_value(value, self.element_type).ir_value
        self.function.builder.store(ir_value, (self + index).ir_value, align=1)

    def load_vector(self, index: Operand) -> Value:
        """Emit an unaligned load of the vector that starts at `index`."""
        return self._load(index, ir.VectorType(self.element_type, LANE_COUNT))

    def view(self, element_type: Any) -> Pointer:
        """Return the same address with another element type."""
        return Pointer(self.function, self.ir_value, element_type)

    def _load(self, index: Operand, ir_type: Any) -> Value:
        address = (self + index).ir_value
        return Value(self.function, self.function.builder.load(address, align=1, typ=ir_type))


class Variable:
    """A mutable stack slot for a loop-carried value. LLVM promotes it to a register."""

    def __init__(self, initial: Value) -> None:
        self._function = initial.function
        with self._function.builder.goto_entry_block():
            self._slot = self._function.builder.alloca(initial.ir_value.type)
        self.value = initial

    @property
    def value(self) -> Value:
        """The current value. Reading it emits a load, and assigning to it emits a store."""
        return Value(self._function, self._function.builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self._function.builder.store(value.ir_value, self._slot)


class Function:
    """A void function under construction. Its arguments are float32 pointers, then int64s."""

    def __init__(self, module: Any, name: str, pointer_count: int, integer_count: int) -> None:
        argument_types = [POINTER] * pointer_count + [INT64] * integer_count
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), argument_types), name)
        entry, body = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(entry).branch(body)
        self.builder = ir.IRBuilder(body)
        self.pointers = [Pointer(self, arg, FLOAT32) for arg in function.args[:pointer_count]]
        self.integers = [Value(self, arg) for arg in function.args[pointer_count:]]

    def to_value(self, operand: Operand, ir_type: Any = INT64) -> Value:
        """Convert a Python number to a constant of `ir_type`. A `Value` is returned unchanged."""
        return operand if isinstance(operand, Value) else Value(self, ir_type(operand))

    def splat(self, number: float, ir_type: Any = FLOAT32) -> Value:
        """Emit a vector with `number` in every lane."""
        return self.to_value(number, ir_type).splat()

    def range(self, start: Operand, stop: Operand, step: int = 1) -> Iterator[Value]:
        """Emit a run-time loop and yield its index once. Python's `range` would unroll it."""
        builder, counter = self.builder, Variable(self.to_value(start))
        header, body, exit_block = (builder.append_basic_block() for _ in range(3))
        builder.branch(header)
        builder.position_at_end(header)
        index = counter.value
        condition = builder.icmp_signed("<", index.ir_value, self.to_value(stop).ir_value)
        builder.cbranch(condition, body, exit_block)
        builder.position_at_end(body)
        yield index
        counter.value = index + step
        builder.branch(header)
        builder.position_at_end(exit_block)

    def call(self, name: str, return_type: Any, operands: Sequence[Any]) -> Any:
        """Emit a call on llvmlite values, declaring the function `name` if necessary."""
        module = self.builder.module
        signature = ir.FunctionType(return_type, [operand.type for operand in operands])
        callee = module.globals.get(name) or ir.Function(module, signature, name)
        return self.builder.call(callee, operands)

    def shuffle(self, first: Any, second: Any, lanes: Sequence[int]) -> Any:
        """Emit a selection of `lanes` from the concatenation of two llvmlite vectors."""
        mask = ir.VectorType(INT32, len(lanes))(list(lanes))
        return self.builder.shuffle_vector(first, second, mask)
