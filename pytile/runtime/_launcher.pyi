"""The launcher, built from csrc/launcher. The headers there say what each field means."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from pytile.errors import Location

_Class = TypeVar("_Class", bound=type)

class Expression:
    @staticmethod
    def integer(negative: bool, magnitude: int, /) -> Expression: ...
    @staticmethod
    def constant(number: float, /) -> Expression: ...
    @staticmethod
    def variable(slot: int, name: str, /) -> Expression: ...
    @staticmethod
    def apply(operator: str, left: Expression, right: Expression, /) -> Expression: ...
    @staticmethod
    def select(condition: Expression, then: Expression, otherwise: Expression, /) -> Expression: ...

class FloatFormat:
    def __init__(self, bits: int, mantissa_bits: int, largest: float, has_infinity: bool, /) -> None: ...

class Scalar:
    def __init__(
        self, slot: int, name: str, dtype: str, bits: int, is_signed: bool, float_format: FloatFormat | None, /
    ) -> None: ...

class Pointer:
    def __init__(self, address: Scalar, is_written: bool, /) -> None: ...

class Buffer:
    def __init__(
        self,
        slot: int,
        name: str,
        dtype: str,
        torch_dtype: torch.dtype,
        accepted: Sequence[tuple[int, int]],
        shape: Sequence[Expression],
        strides: Sequence[Expression],
        is_contiguous: bool,
        is_used: bool,
        is_written: bool,
        may_overlap: bool,
        is_packed: bool,
        /,
    ) -> None: ...

class Equation:
    def __init__(
        self, size: Scalar, input: int, axis: int, of_stride: bool, scale: int, coefficient: int, rest: Expression, /
    ) -> None: ...

class Check:
    def __init__(self, condition: Expression, message: str, location: Location | None, /) -> None: ...

class Signature:
    def __init__(
        self,
        inputs: Sequence[Buffer | Scalar | Pointer],
        outputs: Sequence[Buffer],
        workspaces: Sequence[Buffer],
        equations: Sequence[Equation],
        checks: Sequence[Check],
        slots: int,
        location: Location | None,
        as_bools: Callable[[tuple[Any, ...], Sequence[tuple[int, bool]]], tuple[Any, ...]],
        /,
    ) -> None: ...

class Im2col:
    def __init__(self, lower: int, upper: int, stride: int, /) -> None: ...

class TensorMap:
    def __init__(
        self,
        buffer: Buffer,
        element_bytes: int,
        data_type: int,
        box: Sequence[int],
        swizzle: int,
        im2col: Im2col | None,
        /,
    ) -> None: ...

class Alignment:
    def __init__(self, slot: int, name: str, bytes: int, /) -> None: ...

class Multiple:
    def __init__(self, slot: int, step: int, /) -> None: ...

class Launch:
    def __init__(
        self,
        grid: Sequence[Expression],
        threads: int,
        shared_bytes: int,
        arguments: Sequence[Expression | int],
        maps: Sequence[TensorMap],
        cluster: Sequence[int],
        is_cooperative: bool,
        is_dependent: bool,
        max_blocks: int,
        /,
    ) -> None: ...

class HipRuntime:
    def __init__(
        self, device: int, launch: int, launch_cooperative: int, get_device: int, set_device: int, /
    ) -> None: ...

class Module:
    def __init__(
        self,
        functions: Sequence[int],
        launch: int,
        encode_tensor_map: int,
        encode_im2col: int,
        make_error: Callable[[int], Exception],
        context: int = 0,
        get_context: int = 0,
        set_context: int = 0,
        resident_blocks: Sequence[int] = (),
        hip: HipRuntime | None = None,
        driver_version: int = 0,
    ) -> None: ...

class Plan:
    def __init__(
        self,
        launches: Sequence[Launch],
        alignments: Sequence[Alignment],
        multiples: Sequence[Multiple],
        load: Callable[[int | None], Module],
        size_limits: Sequence[Expression] = (),
        widen: Callable[[], Plan] | None = None,
        relax: Callable[[Sequence[int]], Plan] | None = None,
    ) -> None: ...

class Launcher:
    def __init__(
        self,
        signature: Signature,
        plan: Plan,
        fallbacks: Sequence[Callable[[str], Plan]],
        default_tensor: Callable[[], torch.Tensor],
        separate: Callable[[tuple[Any, ...], Sequence[tuple[int, int]]], tuple[Any, ...] | Callable[..., Any]],
        simulate: Callable[[tuple[Any, ...]], object],
        record: Callable[[tuple[Any, ...]], object],
        /,
    ) -> None: ...
    def call(self, arguments: tuple[object, ...], /) -> Any: ...

class Layouts:
    def call(self, arguments: tuple[object, ...], /) -> tuple[object, ...]: ...

def call_directly(kind: _Class, /) -> _Class: ...
