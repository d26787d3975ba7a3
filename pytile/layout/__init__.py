"""Fragment layouts and shared-memory swizzles."""

from pytile.layout.fragment import Digit, Digits, Layout
from pytile.layout.swizzle import Swizzle

__all__ = ["Digit", "Digits", "Layout", "Swizzle"]
