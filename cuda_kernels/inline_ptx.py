"""Turning PTX, the GPU's assembly language, into device functions. Numba has no way of its own to do so."""

from collections.abc import Callable
from typing import Any

from cuda_kernels.dialect import SIMULATED, DeviceFunction


def instruction(ptx: str, operands: str, twin: Callable[..., Any], pure: bool = True) -> DeviceFunction:
    """A device function that runs `ptx`, or in the simulator its plain-Python `twin`.

    `operands` has a letter for each input and output, as in "ff -> r": f is a float32, r a 32-bit word and l an
    address. A comma at its end makes a tuple of one output. In `ptx`, $0, $1, ... are the outputs, then the inputs.
    An instruction that reads memory or involves other lanes is not pure: the compiler must leave it in place.
    """
    if SIMULATED:
        return twin

    from llvmlite import ir
    from numba.cuda import cgutils, types
    from numba.cuda.extending import intrinsic

    type_of = {"f": types.float32, "r": types.uint32, "l": types.int64}
    inputs, outputs = (side.strip(" ,") for side in operands.split("->"))
    constraints = ",".join([*(f"={letter}" for letter in outputs), *inputs])
    single = len(outputs) == 1
    as_tuple = not single or operands.endswith(",")
    result_type = types.Tuple([type_of[letter] for letter in outputs]) if as_tuple else type_of[outputs]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        given = zip(cgutils.unpack_tuple(builder, arguments[0]), signature.args[0], inputs, strict=True)
        values = [context.cast(builder, value, kind, type_of[letter]) for value, kind, letter in given]
        registers = [context.get_value_type(type_of[letter]) for letter in outputs]
        returns = ir.VoidType() if not outputs else registers[0] if single else ir.LiteralStructType(registers)
        shape = ir.FunctionType(returns, [value.type for value in values])
        assembly = ir.InlineAsm(shape, ptx, constraints, side_effect=not pure)
        returned = builder.call(assembly, values, attrs=() if pure else ("convergent",))
        results = [returned] if single else [builder.extract_value(returned, i) for i in range(len(outputs))]
        return context.make_tuple(builder, result_type, results) if as_tuple else returned

    @intrinsic
    def call(typing_context: Any, *given: Any) -> Any:
        return result_type(types.StarArgTuple.from_types(given)), generate

    return call


def accumulating(ptx: str, count: int, operands: str, twin: Callable[..., Any]) -> DeviceFunction:
    """An `instruction` that updates its first argument, a contiguous local array of `count` floats, where it lies.

    In `ptx`, $0 to $(count - 1) are those floats, and the other inputs follow. `operands` has their letters.
    """
    if SIMULATED:
        return twin

    from llvmlite import ir
    from numba.cuda import cgutils, types
    from numba.cuda.extending import intrinsic

    type_of = {"r": types.uint32, "l": types.int64}
    constraints = ",".join([*["=f"] * count, *operands, *map(str, range(count)), "~{memory}"])  # a number ties the two

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        places = [cgutils.gep_inbounds(builder, first, index) for index in range(count)]
        given = zip(cgutils.unpack_tuple(builder, arguments[1]), signature.args[1], operands, strict=True)
        values = [context.cast(builder, value, kind, type_of[letter]) for value, kind, letter in given]
        values += map(builder.load, places)
        shape = ir.FunctionType(ir.LiteralStructType([ir.FloatType()] * count), [value.type for value in values])
        returned = builder.call(ir.InlineAsm(shape, ptx, constraints, side_effect=True), values, attrs=("convergent",))
        for index, place in enumerate(places):
            builder.store(builder.extract_value(returned, index), place)
        return context.get_dummy_value()

    @intrinsic
    def call(typing_context: Any, sums: Any, *given: Any) -> Any:
        return types.none(sums, types.StarArgTuple.from_types(given)), generate

    return call


def address_function(twin: Callable[..., Any]) -> DeviceFunction:
    """A device function that gives the address at which an array starts, or in the simulator `twin`."""
    if SIMULATED:
        return twin

    from numba.cuda import types
    from numba.cuda.extending import intrinsic

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        return builder.ptrtoint(array.data, context.get_value_type(types.int64))

    @intrinsic
    def address(typing_context: Any, array: Any) -> Any:
        return types.int64(array), generate

    return address
