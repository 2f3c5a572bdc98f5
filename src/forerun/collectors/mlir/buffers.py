"""IREE takes no function on memrefs. Its CPU back end does, as the body of a dispatch, and so they are measured."""

from typing import Any

from forerun.errors import ForerunError
from forerun.workloads.mlir.parsing import bindings, run_passes

_BUFFERS = ("memref.alloc", "bufferization.to_buffer", "memref.get_global")
_DROPPED = ("func.return", "memref.dealloc", "bufferization.to_tensor")


def as_dispatches(module: Any, entries: list[str]) -> str:
    """A module with a function of the same name for each, which runs its loops as they are written."""
    run_passes(module, "inline,func.func(convert-linalg-to-loops)")
    functions = {op.attributes["sym_name"].value: op for op in module.body if op.operation.name == "func.func"}
    with module.context, bindings().Location.unknown():
        return "".join(_wrapped(functions[name], name, number) for number, name in enumerate(entries))


def _wrapped(function: Any, name: str, number: int) -> str:
    ir, block = bindings(), function.regions[0].blocks[0]
    ops, own_arguments = [op.operation for op in block], len(block.arguments)
    for op in reversed([op for op in ops if op.name in _DROPPED]):
        ops.remove(op)
        _erase(op)
    makers = [op for op in ops if op.name in _BUFFERS]
    given = [
        *(each for each in block.arguments if not str(each.type).startswith("tensor")),
        *(o.result for o in makers),
    ]
    with ir.InsertionPoint.at_block_begin(block):
        index = ir.IndexType.get()
        zero = ir.Operation.create("arith.constant", [index], attributes={"value": ir.IntegerAttr.get(index, 0)}).result
        tensors = [_bind(value, block, zero) for value in given]
    for op in makers:
        op.erase()
    for _ in range(own_arguments):
        if any(True for _ in block.arguments[0].uses):
            raise ForerunError("A function that works on both tensors and memrefs cannot be run. Use one kind.")
        block.erase_argument(0)
    ir.Operation.create("func.return", ip=ir.InsertionPoint(block))
    for key in [each for each in ("arg_attrs", "res_attrs", "sym_visibility") if each in function.attributes]:
        del function.attributes[key]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get([a.type for a in block.arguments], []))
    function.attributes["sym_name"] = ir.StringAttr.get(f"dispatch_{number}")

    places, types = range(len(tensors)), ", ".join(tensors)
    names, results = ", ".join(f"%a{n}" for n in places), ", ".join(f"%r{n}" for n in places)
    # Each buffer is its own result, so that IREE copies none.
    arguments = ", ".join(f"%a{n}: {tensors[n]} {{iree.abi.output = {n} : index}}" for n in places)
    return f"""stream.executable private @loops_{number} {{
  stream.executable.export public @dispatch_{number} workgroups() -> (index, index, index) {{
    %one = arith.constant 1 : index
    stream.return %one, %one, %one : index, index, index
  }}
  builtin.module {{ {function.get_asm(use_local_scope=True)} }}
}}
func.func @{ir.StringAttr.get(name)}({arguments}) -> ({types}) {{
  {results} = flow.dispatch @loops_{number}::@dispatch_{number}({names}) : ({types}) -> ({names})
  return {results} : {types}
}}
"""


def _erase(op: Any) -> None:
    if any(True for result in op.results for _ in result.uses):
        raise ForerunError("A function that works on both tensors and memrefs cannot be run. Use one kind.")
    op.erase()


def _bind(value: Any, block: Any, zero: Any) -> str:
    """Take the value from a new argument, and return the type of the tensor that is to be passed."""
    ir, is_buffer = bindings(), str(value.type).startswith("memref")
    kind = value.type if is_buffer else ir.MemRefType.get([], value.type)
    binding = block.add_argument(ir.Type.parse("!stream.binding"), ir.Location.unknown())
    found = ir.Operation.create("stream.binding.subspan", [kind], [binding, zero]).result
    value.replace_all_uses_with(
        found if is_buffer else ir.Operation.create("memref.load", [value.type], [found]).result
    )
    return str(ir.RankedTensorType.get(kind.shape, kind.element_type))
