"""What kernels are written with: arguments, memory, variables, loops and exact multiply-adds.

A kernel is a native function of one pointer, to its arguments as int64 words. It returns 0, or 1 on bad data.
Addresses are plain integers. A load may run past a tensor, since all memory ends in slack; a store never does.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, get_type_hints

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from .machine import Machine
from .values import Value, llvm_type

_POINTER = ir.PointerType()
_I64 = ir.IntType(64)

Word = Annotated[Any, "an address, a size or a stride: an argument that keeps its 64 bits"]


class Variable:
    def __init__(self, initial: Value) -> None:
        self._like = initial
        self._slot = initial.kernel.reserve(initial.raw.type)
        self.set(initial)

    def get(self) -> Any:
        like = self._like
        return Value(like.kernel, like.kernel.builder.load(self._slot, typ=like.raw.type), like.dtype)

    def set(self, value: Value) -> None:
        self._like.kernel.builder.store(value.raw, self._slot)


class Kernel:
    def __init__(self, name: str, machine: Machine) -> None:
        self.machine = machine
        self.module = ir.Module()
        self.module.triple = machine.triple
        function = ir.Function(self.module, ir.FunctionType(_I64, [_I64]), name)
        function.attributes.add("nounwind")
        self._entry = function.append_basic_block()
        self.builder = ir.IRBuilder(function.append_basic_block())
        ir.IRBuilder(self._entry).branch(self.builder.block)
        self.arguments = Value(self, function.args[0], np.int64)
        self._words_read = 0

    def word(self) -> Value:
        """The next argument."""
        self._words_read += 1
        return self.load(self.arguments + 8 * (self._words_read - 1), np.int64)

    def read(self, kind: Any) -> Any:
        """The next arguments, as a named tuple. A field annotated `Word` has 64 bits; a plain one is an int32."""
        if kind is Word:
            return self.word()
        if not hasattr(kind, "_fields"):
            return self.word().astype(np.int32)
        return kind(*map(self.read, get_type_hints(kind, include_extras=True).values()))

    def value(self, number: Any, dtype: DTypeLike = np.int64) -> Value:
        if isinstance(number, Value):
            return number.astype(dtype)
        return Value(self, llvm_type(dtype)(float(number) if np.dtype(dtype).kind == "f" else number), dtype)

    def lane_numbers(self) -> Value:
        lanes = self.machine.lanes
        return Value(self, ir.Constant(llvm_type(np.int32, lanes), list(range(lanes))), np.int32)

    def intrinsic(self, name: str, dtype: DTypeLike | None, lanes: int, *operands: Any) -> Value:
        raws = [operand.raw if isinstance(operand, Value) else operand for operand in operands]
        signature = ir.FunctionType(ir.VoidType() if dtype is None else llvm_type(dtype, lanes), [r.type for r in raws])
        function = self.module.globals.get(f"llvm.{name}") or ir.Function(self.module, signature, f"llvm.{name}")
        return Value(self, self.builder.call(function, raws), dtype or np.void)

    def call(self, address: Value, argument: Value) -> Value:
        """Calls another kernel."""
        function = self.builder.inttoptr(address.raw, ir.PointerType(self.builder.function.ftype))
        return Value(self, self.builder.call(function, [argument.raw]), np.int64)

    def reserve(self, kind: ir.Type) -> ir.Value:
        builder = ir.IRBuilder()
        builder.position_at_start(self._entry)
        slot = builder.alloca(kind)
        slot.align = 64
        return slot

    def stack(self, nbytes: int) -> Value:
        return Value(self, self.builder.ptrtoint(self.reserve(ir.ArrayType(ir.IntType(8), nbytes)), _I64), np.int64)

    def load(self, address: Value, dtype: DTypeLike, lanes: int = 1) -> Value:
        pointer = self.builder.inttoptr(address.raw, _POINTER)
        return Value(self, self.builder.load(pointer, align=1, typ=llvm_type(dtype, lanes)), dtype)

    def store(self, address: Value, value: Value, count: Any = None) -> None:
        """Stores the first `count` lanes: all if it is larger or absent, and none if it is not positive."""
        pointer = self.builder.inttoptr(address.raw, _POINTER)
        if count is None or value.lanes == 1:
            self.builder.store(value.raw, pointer, align=1)
            return
        with self.builder.if_else((count >= value.lanes).raw, likely=True) as (whole, part):
            with whole:
                self.store(address, value)
            with part:
                self._store_part(address, value, np.maximum(count, 0))

    def _store_part(self, address: Value, value: Value, count: Any) -> None:
        if self.machine.has("avx512bw"):
            bits = self.builder.trunc(((1 << count) - 1).raw, ir.IntType(value.lanes))
            mask = self.builder.bitcast(bits, llvm_type(np.bool, value.lanes))
            pointer = self.builder.inttoptr(address.raw, _POINTER)
            self.intrinsic(f"masked.store.{value.suffix}.p0", None, 1, value, pointer, ir.IntType(32)(1), mask)
            return
        spilled = self.stack(value.lanes * value.dtype.itemsize)
        self.store(spilled, value)
        for piece in (1 << bit for bit in range(value.lanes.bit_length() - 1)):
            with self.when((count & piece) != 0):
                offset = (count & -2 * piece) * value.dtype.itemsize
                self.store(address + offset, self.load(spilled + offset, value.dtype, piece))

    def when(self, condition: Any) -> Any:
        return self.builder.if_then(condition.raw)

    def leave(self, status: Any) -> None:
        self.builder.ret(self.value(status).raw)

    @contextmanager
    def loop(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
        """Counts like `range`, except that the body always runs at least once."""
        counter, body = Variable(self.value(start)), self.builder.append_basic_block()
        self.builder.branch(body)
        self.builder.position_at_end(body)
        yield counter.get()
        counter.set(counter.get() + step)
        after = self.builder.append_basic_block()
        self.builder.cbranch((counter.get() < stop).raw, body, after)
        self.builder.position_at_end(after)

    def dot_bytes(self, total: Value, unsigned: Value, signed: Value) -> Value:
        """Adds to each lane the four products of the bytes in it."""
        return self.intrinsic(f"x86.avx512.vpdpbusd.{32 * total.lanes}", np.int32, total.lanes, total, unsigned, signed)

    def dot_pairs(self, total: Value, a: Any, b: Any) -> Value:
        """Adds to each lane the two products of the int16 in it."""
        if self.machine.multiplies_bytes:
            return self.intrinsic(f"x86.avx512.vpdpwssd.{32 * total.lanes}", np.int32, total.lanes, total, a, b)
        if self.machine.has("avx2"):
            name = "x86.avx512.pmaddw.d.512" if total.lanes == 16 else "x86.avx2.pmadd.wd"
            return total + self.intrinsic(name, np.int32, total.lanes, a.view(np.int16), b.view(np.int16))
        products = a.view(np.int16).astype(np.int32) * b.view(np.int16)
        return total + (products.shuffle(range(0, products.lanes, 2)) + products.shuffle(range(1, products.lanes, 2)))


@dataclass
class Table:
    """An array in memory, to be indexed by a scalar or a vector."""

    address: Any
    dtype: DTypeLike

    def __getitem__(self, index: Any) -> Any:
        k, dtype = self.address.kernel, np.dtype(self.dtype)
        if not isinstance(index, Value) or index.lanes == 1:
            return k.load(self.address + k.value(index) * dtype.itemsize, dtype)
        result = ir.Constant(llvm_type(dtype, index.lanes), None)
        for lane in map(ir.IntType(32), range(index.lanes)):
            entry = self[Value(k, k.builder.extract_element(index.raw, lane), index.dtype)]
            result = k.builder.insert_element(result, entry.raw, lane)
        return Value(k, result, dtype)

    def vector(self, index: Any, lanes: int) -> Any:
        return self.address.kernel.load(self.address + index * np.dtype(self.dtype).itemsize, self.dtype, lanes)
