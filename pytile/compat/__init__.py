"""Importing this makes `import tilelang`, `import tvm` and their submodules resolve to pytile."""

from pytile.compat.importer import install

install()
