"""`torch.ops.pytile.launch`, the operator that stands for any kernel in a graph.

The graph allocates the kernel's outputs and passes them among the tensors that it writes, so the operator returns
nothing. Like a plain call, it is invisible to autograd but for the versions of those tensors.
"""

import base64
import hashlib
import pickle
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from pytile import version
from pytile.emit.program import Program
from pytile.errors import ArgumentError, PytileError
from pytile.ir.dtypes import POINTER
from pytile.ir.effects import touched
from pytile.ir.expressions import Buffer, Var, is_memory
from pytile.jit.graphs.outputs import allocate_outputs
from pytile.jit.graphs.tracers import is_tracing
from pytile.jit.graphs.written_views import functionalize, guard_offsets
from pytile.jit.tables import Table, UnstorableError
from pytile.runtime import devices
from pytile.runtime.signature import inputs_of

# Each letter of `kinds` says which list holds the next parameter's argument.
_READ, _WRITE, _INTEGER, _FLOAT, _NONE = "rwifn"
_WRAPPED = "u"  # an integer less 2**64, since torch's are signed
_INTEGERS, _FLOATS = (Integral, np.bool_, torch.SymInt, torch.SymBool), (Real, torch.SymFloat)
_PARAMETERS = "str name, str definition, str kinds, Tensor[] reads, SymInt[] integers, Scalar[] floats"
# torch.cond and its like cannot hold an operator that mutates a list, so each count up to this has an overload.
_MOST_WRITES = 8


class Kernel(Protocol):
    program: Program
    out_idx: list[int]
    pass_configs: dict[Any, Any]
    compile_flags: list[str]

    def taking_outputs(self) -> Callable[..., Any]: ...


class Recordable:
    """A kernel, as graphs know it."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._function = kernel, kernel.program.function
        self._inputs = inputs_of(self._function, kernel.out_idx)
        written, may_overlap = kernel.program.written, self._function.may_overlap
        # Torch keeps only mutated arguments aliased: it may pass the others as they were before the call.
        self.mutated = written | may_overlap if written & may_overlap else written
        self.name = f"{self._function.name}_{self._digest()}"

    @cached_property
    def definition(self) -> str:
        """What another process needs to compile it."""
        return base64.b64encode(zlib.compress(pickle.dumps(self._kernel))).decode()

    @cached_property
    def launch(self) -> Callable[..., Any]:
        return self._kernel.taking_outputs()

    def register(self) -> str:
        _BY_NAME[self.name] = self
        return self.name

    def check(self, arguments: Sequence[Any]) -> None:
        """Refuses a call that no graph can hold. The launch checks the rest."""
        function = self._function

        def refusal(cause: str, hint: str = "") -> ArgumentError:
            return ArgumentError(cause, hint, function.location)

        has_pointer = any(isinstance(it, Var) and it.dtype == POINTER for it in function.params)
        if has_pointer or any(is_memory(it) for kernel in function.kernels for it in touched(*kernel.body)):
            raise refusal(
                f"torch cannot tell what {function.name} reads and writes through a pointer",
                "pass each tensor as a T.Tensor, or call the kernel outside the graph",
            )
        if not self.mutated.intersection(function.params):
            raise refusal(f"{function.name} writes no tensor, so torch would drop it", "call it outside the graph")
        if len(arguments) != len(self._inputs):
            names = ", ".join(it.name for it in self._inputs)
            raise refusal(f"the kernel's arguments are ({names}), but it was given {len(arguments)}")
        for param, value in zip(self._inputs, arguments, strict=True):
            if isinstance(param, Var):
                if not isinstance(value, _INTEGERS + (_FLOATS if param.dtype.is_float else ())):
                    raise refusal(f"{param.name} must be a number of type {param.dtype}, not {type(value).__name__}")
            elif value is not None and not isinstance(value, Tensor):
                raise refusal(f"{param.name} must be a torch tensor, not {type(value).__name__}")
            elif value is not None and value.ndim != len(param.shape):
                raise refusal(f"{param.name} must have rank {len(param.shape)}, but has shape {tuple(value.shape)}")

    def record(self, arguments: Sequence[Any], is_portable: bool = True) -> Any:
        """Makes the call by way of the operator. A portable one carries the kernel's definition."""
        self.check(arguments)
        function, out_idx = self._function, self._kernel.out_idx
        like = next((it for it in arguments if isinstance(it, Tensor)), None)
        device = (devices.default_tensor(self._kernel.program.target) if like is None else like).device
        outputs = allocate_outputs(function, out_idx, arguments, device)
        values = dict(zip(self._inputs, arguments, strict=True))
        values.update(zip((function.params[position] for position in out_idx), outputs, strict=True))
        kinds = "".join(self._kind(param, values[param]) for param in function.params)

        def those(*wanted: str) -> list[Any]:
            return [values[param] for param, own in zip(function.params, kinds, strict=True) if own in wanted]

        integers = [*map(_signed, those(_INTEGER, _WRAPPED))]
        floats = [*map(_float, those(_FLOAT))] or [0.0]  # torch.export cannot save an empty list of Scalar
        definition = self.definition if is_portable else ""
        common, writes = (self.register(), definition, kinds, those(_READ), integers, floats), those(_WRITE)
        if overload := _BY_WRITES.get(len(writes)):
            overload(*common, *writes)
        else:
            _WITH_LIST(*common, writes)
        return outputs[0] if len(outputs) == 1 else outputs

    def _kind(self, param: Buffer | Var, value: object) -> str:
        if isinstance(param, Var):
            return _FLOAT if param.dtype.is_float else _WRAPPED if _is_huge(value) else _INTEGER
        return _NONE if value is None else _WRITE if param in self.mutated else _READ

    def _digest(self) -> str:
        """The same in every process, so that torch's caches hit, and different for kernels that differ."""
        kernel, table = self._kernel, Table()
        mutated = [param in self.mutated for param in self._function.params]
        settings = kernel.out_idx, mutated, kernel.program.target.name, kernel.pass_configs, kernel.compile_flags
        try:
            table.add((self._function, settings, version.__version__))
            content = repr(table.rows)
        except (UnstorableError, RecursionError):
            content = self.definition + repr(settings)
        return hashlib.sha256(content.encode()).hexdigest()[:24]


_BY_NAME: dict[str, Recordable] = {}  # for good, since a graph may outlive its kernel


def record_if_tracing(find: Callable[[], Recordable], arguments: Sequence[Any]) -> Any:
    """The outputs, or NotImplemented if the call should launch as usual."""
    if torch._C._is_tracing():
        raise ArgumentError("torch.jit.trace cannot record a call of a kernel", "use torch.export or torch.compile")
    return find().record(arguments) if is_tracing() else NotImplemented


def record_by_name(name: str, *arguments: Any) -> Any:
    """What Dynamo's graphs call. Only an export leaves the process."""
    return _BY_NAME[name].record(arguments, torch.compiler.is_exporting())


def _is_huge(value: Any) -> bool:
    return isinstance(value, Integral) and int(value) >= 2**63


def _signed(value: Any) -> Any:
    if isinstance(value, torch.SymBool):
        return torch.sym_ite(value, 1, 0)
    return value if isinstance(value, torch.SymInt) else int(value) - 2**64 * _is_huge(value)


def _float(value: Any) -> Any:
    if isinstance(value, torch.SymBool):
        value = _signed(value)
    return torch.sym_float(value) if isinstance(value, torch.SymInt | torch.SymFloat) else float(value)


def _flattened(writes: Sequence[Any]) -> Sequence[Tensor]:
    """An overload's last arguments are tensors, or one list of them."""
    return writes if isinstance(writes[0], Tensor) else list(writes[0])


def _launch(
    name: str,
    definition: str,
    kinds: str,
    reads: list[Tensor],
    integers: list[int],
    floats: list[float],
    *writes: Any,
) -> None:
    kernel = _BY_NAME.get(name) or _BY_NAME.setdefault(name, _load(name, definition, kinds))
    given: dict[str, Sequence[Any]] = {_READ: reads, _WRITE: _flattened(writes), _INTEGER: integers, _FLOAT: floats}
    lists: dict[str, Iterator[Any]] = {kind: iter(values) for kind, values in given.items()}
    lists[_WRAPPED] = (value + 2**64 for value in lists[_INTEGER])
    kernel.launch(*[None if kind == _NONE else next(lists[kind]) for kind in kinds])


def _load(name: str, definition: str, kinds: str) -> Recordable:
    """Compiles the kernel of a graph that another process traced."""
    if not definition:
        raise PytileError(f"this graph was compiled in another process, which had {name}", "save it with torch.export")
    kernel = pickle.loads(zlib.decompress(base64.b64decode(definition)))
    for param, kind in zip(kernel.program.function.params, kinds, strict=True):
        if kind == _READ and param in kernel.program.written:
            raise PytileError(f"{name} may write {param.name} here, unlike where it was traced", "export it here")
    return Recordable(kernel)


def _define(overload: str, writes: str) -> Any:
    def bump_versions(keys: Any, *arguments: Any) -> None:
        """The launcher does so too, but a trace never reaches it."""
        torch.autograd.graph.increment_version(_flattened(arguments[6:]))
        with torch._C._AutoDispatchBelowADInplaceOrView():
            operator.redispatch(keys & torch._C._after_ADInplaceOrView_keyset, *arguments)

    name = f"launch.{overload}"
    _LIBRARY.define(f"{name}({_PARAMETERS}, {writes}) -> ()", tags=(_KEEP_STRIDES, torch.Tag.pt2_compliant_tag))
    _LIBRARY.impl(name, _launch, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, lambda *arguments: guard_offsets(_flattened(arguments[6:])), "Meta")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    _LIBRARY.impl(name, bump_versions, "ADInplaceOrView", with_keyset=True)
    operator = getattr(torch.ops.pytile.launch, overload)
    torch.library.register_torch_dispatch(operator, FunctionalTensorMode, functionalize, lib=_LIBRARY)
    return operator


_LIBRARY = torch.library.Library("pytile", "FRAGMENT")
_KEEP_STRIDES = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)
_WITH_LIST = _define("writes_list", "Tensor(a!)[] writes")
_BY_WRITES = {
    count: _define(f"writes_{count}", ", ".join(f"Tensor(a{i}!) write{i}" for i in range(count)))
    for count in range(1, _MOST_WRITES + 1)
}
