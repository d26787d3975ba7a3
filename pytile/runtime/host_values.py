"""The values that are known at launch, and IR expressions over them in the form that the launcher evaluates."""

from pytile.errors import CompileError
from pytile.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, POINTER, DType
from pytile.ir.expressions import FALSE, TRUE, Binary, Buffer, Cast, Const, Expr, Select, Unary, Var
from pytile.ir.function import PrimFunc
from pytile.ir.walk import variables
from pytile.runtime._launcher import Expression


class HostValues:
    """Gives each parameter, workspace and run-time size a slot in the launcher's table."""

    def __init__(self, function: PrimFunc) -> None:
        tensors = [param for param in function.params if isinstance(param, Buffer)]
        sizes = [var for tensor in tensors for expr in (*tensor.shape, *tensor.pitches) for var in variables(expr)]
        holders = dict.fromkeys([*function.params, *function.workspaces, *sizes])
        self.slots: dict[Buffer | Var, int] = {holder: slot for slot, holder in enumerate(holders)}

    def variable(self, holder: Buffer | Var) -> Expression:
        if holder not in self.slots:
            raise CompileError(
                f"{holder.name} has no value at launch", "use it in a tensor's shape, or make it a scalar parameter"
            )
        return Expression.variable(self.slots[holder], holder.name)

    def lower(self, expr: Expr) -> Expression:
        match expr:
            case Const(value) if expr.dtype.is_float:
                return _converted(Expression.constant(value), expr.dtype)
            case Const(value):
                return _integer(int(value))
            case Var():
                return self.variable(expr)
            case Select(condition, then, otherwise):
                return Expression.select(self.lower(condition), self.lower(then), self.lower(otherwise))
            case Binary("and", left, right):
                return self.lower(Select(left, right, FALSE))
            case Binary("or", left, right):
                return self.lower(Select(left, TRUE, right))
            case Binary(op, left, right) if not (left.dtype.is_float and op in ("//", "%")):
                result = Expression.apply(op, self.lower(left), self.lower(right))
                # Sizes do not wrap, so that one too large is refused and not mistaken for another.
                return result if expr.dtype in (INT32, INT64) else _converted(result, expr.dtype)
            case Unary("not", value):
                return self.lower(Binary("==", value, FALSE))
            case Unary("-", value):
                return self.lower(Binary("-", Const(0, value.dtype), value))
            case Unary("~", value):
                return _converted(Expression.apply("^", self.lower(value), _integer(-1)), value.dtype)
            case Cast(value):
                widens = value.dtype in (INT32, POINTER) and expr.dtype == INT64
                return self.lower(value) if widens else _converted(self.lower(value), expr.dtype)
        raise CompileError(
            "a shape, a grid or an assert outside the kernel may only do arithmetic on sizes and scalar parameters",
            "compute the value in Python, and pass it as a scalar parameter",
        )


def _integer(value: int) -> Expression:
    return Expression.integer(value < 0, abs(value))


def _converted(value: Expression, dtype: DType) -> Expression:
    if dtype == BOOL:
        return Expression.apply("!=", value, _integer(0))
    if dtype.lanes > 1 or (dtype.is_float and dtype not in (FLOAT32, FLOAT64)):
        raise CompileError(f"{dtype} arithmetic is only possible inside a kernel", "cast the operands to float32")
    return Expression.apply(f"to_{dtype.kind}", value, _integer(dtype.bits))
