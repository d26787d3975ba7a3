"""The permutation of shared memory that TMA and WGMMA share."""


def swizzled(addresses, width):
    """Within each `width` bytes, the index of a 16-byte chunk is xored with that of its 128-byte line."""
    return addresses ^ (addresses // 128 % (width // 16) * 16) if width else addresses
