"""C++ identifiers for the author's names."""

import re
import unicodedata
from collections import ChainMap
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count

from pytile.ir.expressions import Buffer, Var
from pytile.ir.function import Kernel, PrimFunc
from pytile.ir.statements import Block, Declare
from pytile.ir.walk import bound_by, named_buffers, statements

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class compl
    concept const consteval constexpr constinit const_cast continue co_await co_return co_yield decltype default delete
    do double dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable
    namespace new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast
    requires return short signed sizeof static static_assert static_cast struct switch template this thread_local throw
    true try typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while xor xor_eq tl
"""
# The headers that nvcc includes by itself define these as macros, and hundreds of names in capitals.
_MACROS = r"""
    [A-Z][A-Z0-9]*_[A-Z0-9_]*[A-Z0-9][fl0-9x]* [A-Z]{3,}[0-9]*X? cuda[A-Z]\w* [LP]_(tmp|cterm|cuser)\w+
    linux unix errno assert assert_perror alloca offsetof stdin stdout stderr math_errhandling strn?dupa
    (is|to)(ascii|subnormal|\w+_l) va_(start|end|arg|copy) (hto[bl]e|[bl]e)\d\d(toh)?
"""
_RESERVED = re.compile("|".join((_KEYWORDS + _MACROS).split()))
# Names such as `main` and `make_kernel`, which tell no kernel from another.
_GENERIC = re.compile(
    r"(?:main|kernel|prim|func|function|fn|f|program|impl|inner|body|run|wrapper|factory|make|build|get|create|[\d_])+"
)


def identifier(name: str) -> str:
    """Letters that C++ may lack are dropped, and so are the underscores that it reserves."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    plain = "_".join(re.findall("[A-Za-z0-9]+", plain))
    plain = plain if plain[:1].isalpha() else f"v{plain}"
    return f"{plain}_" if _RESERVED.fullmatch(plain) else plain


def kernel_symbols(function: PrimFunc) -> list[str]:
    """What a profile shows. The compiler's own kernels are named last, so that they rename none of the author's."""
    kernels, symbols = function.kernels, dict[int, str]()
    for number, at in enumerate(sorted(range(len(kernels)), key=lambda at: kernels[at].internal), 1):
        symbol = identifier(kernels[at].name or _usual_name(function, number))
        while symbol in symbols.values():
            symbol = identifier(f"{symbol}_{number}")
        symbols[at] = symbol
    return [symbols[at] for at in range(len(kernels))]


def _usual_name(function: PrimFunc, number: int) -> str:
    """In a factory `gemm`, `main` is `gemm_kernel`, and `main_tail` is `gemm_tail_kernel`."""
    name = function.name
    if factory := next((it for it in reversed(function.factories) if not _GENERIC.fullmatch(it)), None):
        name = factory if _GENERIC.fullmatch(name) else re.sub("^main(?=_)", factory.removesuffix("_kernel"), name)
    return f"{name.removesuffix('_kernel')}_kernel_{number if number > 1 else ''}"


class Names:
    """No name hides another, but sibling scopes may use the same ones."""

    def __init__(self) -> None:
        self._names: ChainMap[Hashable, str] = ChainMap()
        self._taken: ChainMap[str, None] = ChainMap()
        self._numbers: ChainMap[tuple[str, int], int] = ChainMap()  # the lowest suffix that may be free

    def __getitem__(self, thing: Hashable) -> str:
        return self._names[thing]

    def bind(self, thing: Hashable, wish: str, first: int = 1) -> str:
        """The first that is free of `wish`, `wish_2` and so on, counting from `first`."""
        for number in count(self._numbers.get((wish, first), first)):
            if (name := identifier(f"{wish}_{number}" if number > 1 else wish)) not in self._taken:
                break
        self._names[thing], self._numbers[wish, first] = name, number
        self._taken[name] = None
        return name

    def reserve(self, name: str) -> None:
        self._taken[name] = None


class KernelNames(Names):
    """The compiler's variables give way: none takes a name that one of the author's will want in its scope."""

    def __init__(self, traced: Kernel, params: Iterable[Buffer | Var]) -> None:
        super().__init__()
        buffers = list(named_buffers(*traced.body))
        named = [*params, *traced.blocks, *buffers, *(it.root for it in buffers), *_declared_in(traced.body)]
        self._authors = set(map(_origin, named))
        self._wanted = {it.name for it in named}

    def declare(self, thing: Buffer | Var) -> str:
        return self.bind(thing, thing.name) if _origin(thing) in self._authors else self.invent(thing, thing.name)

    def invent(self, thing: Hashable, wish: str) -> str:
        """A name for something of the compiler's."""
        return self.bind(thing, wish, first=2 if wish in self._wanted else 1)

    @contextmanager
    def scope(self, body: Block = ()) -> Iterator[None]:
        outer = self._names, self._taken, self._numbers, self._wanted
        self._names, self._taken, self._numbers = outer[0].new_child(), outer[1].new_child(), outer[2].new_child()
        self._wanted = {it.name for it in _declared_in(body) if _origin(it) in self._authors}
        yield
        self._names, self._taken, self._numbers, self._wanted = outer


def _declared_in(block: Block) -> Iterator[Buffer | Var]:
    for stmt in statements(block):
        yield from (stmt.buffer,) if isinstance(stmt, Declare) else bound_by(stmt)


def _origin(thing: Buffer | Var) -> Hashable:
    """The passes keep a variable, but replace a buffer with another of the same name and line."""
    return (thing.name, thing.location) if isinstance(thing, Buffer) else thing
