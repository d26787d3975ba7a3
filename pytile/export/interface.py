"""The parameters of an exported function, as C declares them."""

from dataclasses import dataclass

from pytile.emit.names import Names
from pytile.emit.program import Program
from pytile.export.arithmetic import readable
from pytile.ir import dtypes
from pytile.ir.dtypes import POINTER, DType
from pytile.ir.expressions import Buffer, Expr, Var
from pytile.ir.walk import variables

C_TYPES: dict[DType, str] = {dtypes.BOOL: "bool", dtypes.FLOAT32: "float", dtypes.FLOAT64: "double"} | {
    dtype: f"{dtype}_t" for dtype in dtypes.DTYPES.values() if dtype.is_integer
}
# What the function itself uses, and what C reserves and C++ does not.
_TAKEN = ("stream", "tl_host", "restrict", "typeof_unqual", "complex", "imaginary", "noreturn", "I", "uintptr_t")


@dataclass(frozen=True)
class Parameter:
    holder: Buffer | Var
    name: str
    declaration: str
    comment: str


class Interface:
    """The function's own parameters in order, outputs included, and then its run-time sizes as they first appear."""

    def __init__(self, program: Program) -> None:
        self._program, params = program, program.function.params
        tensors = [param for param in params if isinstance(param, Buffer)]
        mentioned = [
            var
            for tensor in tensors
            for expr in (*tensor.shape, *(tensor.strides or ()))
            for var in sorted(variables(expr), key=lambda var: var.name)
        ]
        self.sizes = [var for var in dict.fromkeys(mentioned) if var not in set(params)]
        self.names = Names()
        for name in (*_TAKEN, *C_TYPES.values(), *(launch.symbol for launch in program.launches)):
            self.names.reserve(name)
        holders = [*params, *self.sizes]
        for holder in holders:
            self.names.bind(holder, holder.name)
        self.parameters = [self._tensor(it) if isinstance(it, Buffer) else self._scalar(it) for it in holders]

    def _tensor(self, tensor: Buffer) -> Parameter:
        name, alignment = self.names[tensor], self._program.alignments.get(tensor)
        notes = [
            f"{tensor.dtype}[{self._listed(tensor.shape)}]",
            "contiguous" if tensor.strides is None else f"strides ({self._listed(tensor.strides)})",
            f"aligned to {alignment} bytes" if alignment else "unused",
        ]
        const = "" if tensor in self._program.written else "const "
        return Parameter(tensor, name, f"{const}{C_TYPES.get(tensor.dtype, 'void')} *{name}", ", ".join(notes))

    def _scalar(self, var: Var) -> Parameter:
        name = self.names[var]
        if var in self.sizes:  # wide, so that one too large is refused and not cut short by the caller's compiler
            declaration, comment = f"int64_t {name}", "a size"
        elif var.dtype == POINTER:
            declaration, comment = f"void *{name}", "an address"
        elif var.dtype in C_TYPES:
            declaration, comment = f"{C_TYPES[var.dtype]} {name}", str(var.dtype)
        else:
            declaration, comment = f"double {name}", f"rounded to {var.dtype}"
        step = self._program.multiples.get(var, 1)
        return Parameter(var, name, declaration, f"{comment}, a multiple of {step}" if step > 1 else comment)

    def _listed(self, expressions: tuple[Expr, ...]) -> str:
        return ", ".join(readable(expr, self.names) for expr in expressions)
