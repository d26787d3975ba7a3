"""The kernel language: `import pytile.language as T`."""

from pytile.frontend.functions import macro, prim_func
from pytile.language.allocation import alloc_buffer, alloc_fragment, alloc_global, alloc_local, alloc_shared, alloc_var
from pytile.language.arrays import Ref
from pytile.language.atomics import (
    atomic_add,
    atomic_addx2,
    atomic_addx4,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_store,
)
from pytile.language.barriers import *  # noqa: F403
from pytile.language.branches import And, Else, If, Not, Or, Select, Then, assume, if_then_else
from pytile.language.clusters import *  # noqa: F403
from pytile.language.copies import clear, copy, fill
from pytile.language.dtypes import dtype
from pytile.language.eager import *  # noqa: F403
from pytile.language.elementary import (
    acos,
    asin,
    atan,
    atan2,
    copysign,
    cos,
    cosh,
    erf,
    exp,
    exp2,
    exp10,
    expm1,
    fma,
    fmod,
    log,
    log1p,
    log2,
    log10,
    rsqrt,
    sigmoid,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
)
from pytile.language.foreign import *  # noqa: F403
from pytile.language.kernels import (
    Kernel,
    get_block_binding,
    get_block_bindings,
    get_block_extent,
    get_thread_binding,
    get_thread_bindings,
    get_thread_extent,
    sync_threads,
    use_swizzle,
)
from pytile.language.layouts import *  # noqa: F403
from pytile.language.loops import (
    Parallel,
    Pipelined,
    grid,
    loop_break,
    serial,
    static_range,
    unroll,
    vectorized,
)
from pytile.language.maths import (
    Cast,
    abs,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    cast,
    ceil,
    ceildiv,
    clamp,
    dp4a,
    evaluate,
    floor,
    floordiv,
    floormod,
    infinity,
    isfinite,
    isinf,
    isnan,
    max,
    max_value,
    min,
    min_value,
    popcount,
    pow,
    reinterpret,
    round,
    shift_left,
    shift_right,
    trunc,
    truncdiv,
    truncmod,
)
from pytile.language.matmul import GemmWarpPolicy, gemm
from pytile.language.narrow import *  # noqa: F403
from pytile.language.parameters import FragmentBuffer, LocalBuffer, SharedBuffer, StridedTensor, Tensor, dynamic
from pytile.language.patches import *  # noqa: F403
from pytile.language.pointers import *  # noqa: F403
from pytile.language.printing import *  # noqa: F403
from pytile.language.random_numbers import *  # noqa: F403
from pytile.language.reducers import *  # noqa: F403
from pytile.language.reductions import cummax, cumsum, reduce_absmax, reduce_abssum, reduce_max, reduce_min, reduce_sum
from pytile.language.roles import *  # noqa: F403
from pytile.language.scheduler import *  # noqa: F403
from pytile.language.transfers import *  # noqa: F403
from pytile.language.views import *  # noqa: F403
from pytile.language.warps import *  # noqa: F403
from pytile.language.workers import Persistent, thread_binding

bool = dtype("bool")
int8, int16, int32, int64 = dtype("int8"), dtype("int16"), dtype("int32"), dtype("int64")
uint8, uint16, uint32, uint64 = dtype("uint8"), dtype("uint16"), dtype("uint32"), dtype("uint64")
float8_e4m3, float8_e4m3fn, float8_e5m2 = dtype("float8_e4m3"), dtype("float8_e4m3fn"), dtype("float8_e5m2")
float16, bfloat16, float32, float64 = dtype("float16"), dtype("bfloat16"), dtype("float32"), dtype("float64")

# Other spellings that programs use.
short, int, long, uint, half, float, double = int16, int32, int64, uint32, float16, float32, float64
Buffer, symbolic = Tensor, dynamic
Serial, Unroll, Vectorized, parallel = serial, unroll, vectorized, serial

__all__ = [  # noqa: RUF022
    # Functions and parameters
    "prim_func", "macro", "Tensor", "StridedTensor", "Buffer", "SharedBuffer", "FragmentBuffer", "LocalBuffer", "Ref",
    "dynamic", "symbolic",
    # Kernels
    "Kernel", "get_thread_binding", "get_thread_bindings", "get_thread_extent", "get_block_binding",
    "get_block_bindings", "get_block_extent", "use_swizzle", "sync_threads",
    # Storage
    "alloc_shared", "alloc_fragment", "alloc_local", "alloc_global", "alloc_buffer", "alloc_var",
    # Loops and branches
    "Parallel", "Pipelined", "Persistent", "serial", "Serial", "parallel", "unroll", "Unroll", "vectorized",
    "Vectorized", "grid", "thread_binding", "static_range", "loop_break",
    "If", "Then", "Else", "if_then_else", "Select", "And", "Or", "Not", "assume", "evaluate",
    # Tile operations
    "copy", "fill", "clear", "gemm", "GemmWarpPolicy", "cumsum", "cummax",
    "reduce_sum", "reduce_max", "reduce_min", "reduce_absmax", "reduce_abssum",
    # Atomics
    "atomic_add", "atomic_addx2", "atomic_addx4", "atomic_max", "atomic_min", "atomic_load", "atomic_store",
    # Dtypes
    "dtype", "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float8_e4m3", "float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64",
    "short", "int", "long", "uint", "half", "float", "double",
    "cast", "Cast", "reinterpret", "infinity", "max_value", "min_value",
    # Arithmetic
    "min", "max", "clamp", "abs", "pow", "ceildiv", "floordiv", "floormod", "truncdiv", "truncmod",
    "shift_left", "shift_right", "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "popcount", "dp4a",
    "floor", "ceil", "trunc", "round", "isnan", "isinf", "isfinite",
    "exp", "exp2", "exp10", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "sigmoid", "erf",
    "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "fmod", "copysign", "fma",
]  # fmt: skip
