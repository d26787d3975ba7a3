"""A function under `jit`, which keeps the kernels that it has compiled."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial, update_wrapper
from types import FunctionType
from typing import Any, Generic, NamedTuple, ParamSpec, Self, Unpack

from pytile.errors import CompileError, Location
from pytile.ir.function import PrimFunc
from pytile.jit.checks import Check
from pytile.jit.eager import Binder, Template
from pytile.jit.graphs.hooks import constant_to_dynamo, known_to_dynamo, refused_by_dynamo
from pytile.jit.kernel import JITKernel, OutIdx, Settings, check_settings, compile
from pytile.jit.keys import copied, frozen
from pytile.jit.parallel import Executor, compile_all
from pytile.jit.pickling import is_found_by_name, portable
from pytile.jit.reads import Reads
from pytile.jit.symbols import BySymbols
from pytile.jit.versions import Versions, is_same_function
from pytile.language.frontend.eager import Definition
from pytile.runtime.devices import choose_target
from pytile.targets import Target

P = ParamSpec("P")


class _Compiled(NamedTuple):
    kernel: JITKernel
    reads: Reads


class JITFunction(Generic[P]):
    """Calling a factory gives its kernel. Calling an eager function launches its kernel, and gives the outputs.

    Either is compiled once for each target and set of static values, and again if something that it read has changed.
    """

    __qualname__: str

    def __init__(self, factory: Callable[P, object], out_idx: OutIdx, settings: Settings) -> None:
        update_wrapper(self, factory)
        self.factory: Callable[..., object] = factory
        self.out_idx, self.settings = copied(out_idx), copied(settings)
        self.signature = inspect.signature(factory)
        self._definition: Definition | None = None
        self._unreadable: CompileError | None = None  # a factory can do without its source
        if isinstance(factory, FunctionType):
            try:
                self._definition = Definition(factory)
            except CompileError as error:
                self._unreadable = error
        self._forget_kernels()

    def _forget_kernels(self) -> None:
        self._by_values: dict[object, Versions[_Compiled]] = {}
        self._by_spelling: dict[object, Versions[_Compiled]] = {}  # spares a repeated call the binding of its arguments
        self._by_symbols = BySymbols[_Compiled]()
        self._by_template: dict[tuple[Target, Template, object], JITKernel] = {}

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name if it has one, as a function is. Its kernels are left behind."""
        if is_found_by_name(self):
            return self.__qualname__
        names = self._definition.names_in_annotations if self._definition else {}
        return object.__new__, (type(self),), portable((self.factory, self.out_idx, self.settings, names))

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *arguments, names = state
        JITFunction.__init__(self, *arguments)
        if self._definition:
            self._definition.names_in_annotations = names

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @known_to_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (binder := self._binder) is None:
            return self._factory_kernel(args, kwargs)
        template, arguments = binder.bind(args, kwargs)
        return self._eager_kernel(template, binder.complete(arguments))(*arguments)

    @property
    def is_eager(self) -> bool:
        return self._binder is not None

    @property
    def kernels(self) -> list[JITKernel]:
        """Those that it has compiled so far."""
        eager = [kernel for (_, it, _), kernel in self._by_template.items() if it is it.versions.latest]
        return eager + [versions.latest.kernel for versions in self._by_values.values()]

    @property
    def static_signature(self) -> inspect.Signature:
        """What compiling it takes when no tensor is at hand: for an eager function, static values and constants."""
        if not (self._definition and self.is_eager):
            return self.signature
        keyword = inspect.Parameter.KEYWORD_ONLY
        found = {name: inspect.Parameter(name, keyword) for name in self._definition.constant_names}
        for name, one in self.signature.parameters.items():
            if name not in self._definition.run_time and one.kind is not one.VAR_POSITIONAL:
                found[name] = one.replace(kind=max(one.kind, keyword))
        return inspect.Signature(list(found.values()))

    @known_to_dynamo
    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        """The kernel for these arguments. Keywords for its constants can replace an eager function's tensors."""
        return (
            self._eager_kernel(*self._binder.bind(args, kwargs)) if self._binder else self._factory_kernel(args, kwargs)
        )

    @refused_by_dynamo
    def par_compile(
        self,
        configs: Iterable[Mapping[str, Any] | tuple[Any, ...]],
        num_workers: int | None = None,
        ignore_error: bool = False,
        executor: Executor = "thread",
    ) -> list[JITKernel | None]:
        """A kernel for each dict of keywords or tuple of arguments. With `ignore_error`, one that fails is None."""
        jobs = [partial(self.compile, **c) if isinstance(c, Mapping) else partial(self.compile, *c) for c in configs]
        return compile_all(jobs, num_workers, ignore_error, executor)

    @refused_by_dynamo
    def get_tir(self, *args: Any, **kwargs: Any) -> PrimFunc:
        if self._binder:
            template, arguments = self._binder.bind(args, kwargs)
            return template.trace(template.constants(arguments))
        try:
            function = self.factory(*copied(args), **copied(kwargs))
        except CompileError as error:
            if self._unreadable and not error.location:  # it called a T function, so it is eager after all
                raise self._unreadable from None
            raise
        if not isinstance(function, PrimFunc):
            code = inspect.unwrap(self.factory).__code__
            raise CompileError(
                f"{code.co_name} must return a @T.prim_func, but returned {type(function).__name__}",
                "define the kernel inside it, and end with `return main`",
                Location(code.co_filename, code.co_firstlineno),
            )
        return function

    def get_kernel_source(self, *args: Any, **kwargs: Any) -> str:
        return self.compile(*args, **kwargs).get_kernel_source()

    def run_time_arguments(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Those that an eager call passes to its kernel, in order, less any left out. A factory has none."""
        arguments = self._binder.split(args, kwargs)[0] if self._binder else []
        return [argument for argument in arguments if argument is not inspect.Parameter.empty]

    def state_read_by(self, kernel: JITKernel) -> list[Check]:
        """The globals, cells and attributes that the traces of one of its kernels have read."""
        reads = [template.reads for (_, template, _), it in self._by_template.items() if it is kernel]
        reads += [it.reads for versions in self._by_values.values() for it in versions.kept if it.kernel is kernel]
        return [check for one in reads for check in one.checks]

    @constant_to_dynamo
    def with_settings(self, **settings: Unpack[Settings]) -> Self:
        """The same function, with some keywords of `jit` replaced."""
        check_settings(settings)
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), settings=self.settings | settings)
        changed._forget_kernels()
        return changed

    @cached_property
    def _binder(self) -> Binder | None:
        """Made at the first use, when the macros that the function calls have been defined."""
        if not (self._definition and self._definition.is_eager):
            return None
        if self.out_idx is not None:
            raise CompileError(
                "an eager function takes no `out_idx`",
                "allocate each output with T.empty, and return it",
                self._definition.location,
            )
        return Binder(self._definition, self.signature)

    def _factory_kernel(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> JITKernel:
        target = choose_target(self.settings.get("target"))
        spelling = (target, *map(frozen, args), *kwargs, *map(frozen, kwargs.values()), len(args))
        if versions := self._by_spelling.get(spelling):
            if (latest := versions.latest).reads.are_unchanged():
                return latest.kernel
            if known := versions.find():
                return known.kernel
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        versions = self._by_values.get(key := (target, frozen(bound.arguments)))

        def make() -> _Compiled:
            with (reads := Reads(self.factory, bound.arguments)).tracing():
                function = self.get_tir(*args, **kwargs)
            return _Compiled(self._compile(function, [it.kernel for it in versions.kept] if versions else []), reads)

        if versions:
            self._by_spelling[spelling] = versions
            return versions.find_or_make(make).kernel
        if alike := self._by_symbols.find(key):
            return alike.kernel
        # Of threads that get here together, all return the first one's.
        first = self._by_spelling[spelling] = self._by_values.setdefault(key, Versions(make()))
        self._by_symbols.add(key, first)
        return first.latest.kernel

    def _eager_kernel(self, template: Template, arguments: list[Any]) -> JITKernel:
        constants = template.constants(arguments)
        key = (choose_target(self.settings.get("target")), template, constants)
        if known := self._by_template.get(key):
            return known
        earlier = [it for other in template.versions.kept if (it := self._by_template.get((key[0], other, constants)))]
        for old in list(self._by_template):
            if old[1] not in old[1].versions.kept:  # no call leads to it
                self._by_template.pop(old, None)
        return self._by_template.setdefault(key, self._compile(template.trace(constants), earlier))

    def _compile(self, function: PrimFunc, earlier: list[JITKernel]) -> JITKernel:
        """Reuses an earlier kernel if the new trace gave the same IR."""
        same = (kernel for kernel in earlier if is_same_function(kernel.prim_func, function))
        return next(same, None) or compile(function, self.out_idx, **self.settings)
