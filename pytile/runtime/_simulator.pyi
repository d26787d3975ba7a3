LAUNCH: int
ENCODE_TENSOR_MAP: int

def take_fault() -> tuple[str, str, int, int]: ...
