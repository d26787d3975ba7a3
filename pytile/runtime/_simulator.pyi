from collections.abc import Sequence

LAUNCH: int
ENCODE_TENSOR_MAP: int
ENCODE_IM2COL: int

def take_fault() -> tuple[str, str, int, int]: ...

class CallMemory:
    def __init__(self, has_raw_pointers: bool, /) -> None: ...
    def add(
        self,
        name: str,
        address: int,
        element_bytes: int,
        shape: Sequence[int],
        strides: Sequence[int],
        is_written: bool,
        /,
    ) -> None: ...

class FilledMemory:
    def __init__(self, bytes: int, value: int, /) -> None: ...
