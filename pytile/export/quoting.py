"""Keeps an author's text data in C++ and in CMake."""

import re


def c_string(text: str) -> str:
    """An octal escape ends after three digits, and a question mark could start a trigraph."""
    data = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(it) if 32 <= it < 127 and it not in b'"\\?' else f"\\{it:03o}" for it in data) + '"'


def cmake_argument(text: str) -> str:
    """A property's value is read twice: as an argument, and then as a list with generator expressions."""
    literal = text.replace("$<", "$<1:$><").replace(";", "\\;")
    return '"' + re.sub(r'[\\"$]', r"\\\g<0>", literal) + '"'
