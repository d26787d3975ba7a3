"""A kernel is what its source and its arguments are now."""

import importlib.util
import linecache
import sys
import textwrap
from dataclasses import dataclass, field
from types import ModuleType

import pytest
import torch

import pytile
import pytile.language as T
from pytile.ir.statements import Store
from pytile.ir.walk import statements
from pytile.jit import factory

HEAD = """\
import dataclasses, functools, os, threading, types
import numpy as np, torch
import pytile, pytile.language as T
"""
STYLES = {
    "eager": """
@pytile.jit
def build(Y, arg=None):
    Y: T.Tensor((1,), "int32")
    with T.Kernel(1):
        Y[0] = {0}
""",
    "factory": """
@pytile.jit
def build(arg=None):
    gain = {0}
    @T.prim_func
    def main(Y: T.Tensor((1,), "int32")):
        with T.Kernel(1):
            Y[0] = gain
    return main
""",
}


class Traced:
    """Stands for a compiled kernel, which these tests have no need of."""

    def __init__(self, function, *_, **__):
        self.prim_func = function
        self.stored = next(it.value.value for it in statements(function.kernels[0].body) if isinstance(it, Store))


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(factory, "compile", Traced)

    def load(text, **names):
        (path := tmp_path / f"kernels{len(list(tmp_path.iterdir()))}.py").write_text(text)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        vars(module := importlib.util.module_from_spec(spec)).update(names)
        spec.loader.exec_module(module)
        return module

    return load


OBJECT = "class Config:\n    shared = 1\n    def __init__(self): self.gain = 2\n{}\nconfig = Config()"
# What is defined, how a kernel reads 2 from it, and what makes that 3.
READS = {
    "a global": ("GAIN = 2", "GAIN", "GAIN = 3"),
    "a module's attribute": ("settings.GAIN = 2", "settings.GAIN", "settings.GAIN = 3"),
    "a module that is passed on": ("settings.GAIN = 2\nget = lambda m: m.GAIN", "get(settings)", "settings.GAIN = 3"),
    "an item": ("TABLE = {'a': [1, 2]}", "TABLE['a'][1]", "TABLE['a'][1] = 3"),
    "a computed item": ("TABLE = {'a': [1, 2]}", "TABLE[chr(97)][len('a')]", "TABLE['a'][1] = 3"),
    "a missing item": ("TABLE = {}", "TABLE.get('a', 2)", "TABLE['a'] = 3"),
    "a length": ("TAPS = [1] * 20", "len(TAPS) - 18", "TAPS.append(1)"),
    "a set": ("TAPS = {2}", "max(TAPS)", "TAPS.add(3)"),
    "an equal number": ("TAPS = [1]", "len(str(*TAPS)) + 1 - (str(*TAPS) > '1')", "TAPS[0] = 1.0"),
    "a zero's sign": ("ZERO = 0.0", "len(str(ZERO)) - 1", "ZERO = -0.0"),
    "an array": ("TAPS = np.array([2])", "int(TAPS[0])", "TAPS += 1"),
    "a tensor": ("TAPS = torch.tensor([2])", "TAPS.item()", "TAPS += 1"),
    "a field": (OBJECT.format(""), "config.gain", "config.gain = 3"),
    "a class's field": (OBJECT.format(""), "config.shared + 1", "Config.shared = 2"),
    "a field that hides a class's": (OBJECT.format(""), "config.shared + 1", "config.shared = 2"),
    "a slot": (OBJECT.format("    __slots__ = ['gain']"), "config.gain", "config.gain = 3"),
    "a method": (OBJECT.format("    def get(self): return self.gain"), "config.get()", "config.gain = 3"),
    "a property": (OBJECT.format("    it = property(lambda self: self.gain)"), "config.it", "config.gain = 3"),
    "a call": (OBJECT.format("    def __call__(self): return self.gain"), "config()", "config.gain = 3"),
    "a missing field": (OBJECT.format(""), "getattr(config, 'more', 2)", "config.more = 3"),
    "a computed field": (OBJECT.format(""), "getattr(config, 'ga' + 'IN'.lower())", "config.gain = 3"),
    "a formatted field": (OBJECT.format(""), "getattr(config, 'ga{}'.format('in'))", "config.gain = 3"),
    "a field of a result": (
        OBJECT.format("") + "\nfind = lambda _: config\nread = lambda name: getattr(find('first'), name)",
        "read('gain')",
        "config.gain = 3",
    ),
    "a field with a text for a default": (
        OBJECT.format("") + "\nread = lambda it, name: getattr(it, name, 'none')",
        "read(config, 'gain')",
        "config.gain = 3",
    ),
    "a namespace": ("config = types.SimpleNamespace(gain=2)", "vars(config)['gain']", "config.gain = 3"),
    "a torch module": (
        "net = torch.nn.Module()\nnet.inner = torch.nn.Module()\nnet.inner.gain = 2",
        "net.inner.gain",
        "net.inner.gain = 3",
    ),
    "a helper": ("GAIN = 2\ndef inner(): return GAIN\ndef get(): return inner()", "get()", "GAIN = 3"),
    "a helper that is replaced": ("def get(): return 2", "get()", "def get(): return 3"),
    "a partial": ("TAPS = [2]\nget = functools.partial(sum, TAPS)", "get()", "TAPS[0] = 3"),
    "a default": ("TAPS = [2]\ndef get(taps=TAPS): return taps[0]", "get()", "TAPS[0] = 3"),
    "a closure": (
        "def make(gain):\n    def put(new):\n        nonlocal gain\n        gain = new\n"
        "    return lambda: gain, put\nget, put = make(2)",
        "get()",
        "put(3)",
    ),
    "a built-in that is hidden": ("", "abs(2)", "abs = lambda x: 3"),
    "the environment, by a helper": (
        "get = lambda k: os.getenv(k, default=2)",
        "int(get('A_B'))",
        "patch.setenv('A_B', '3')",
    ),
    "a name in the environment": ("", "2 + ('A_B' in os.environ)", "patch.setenv('A_B', '')"),
    "a setting that is made on first use": (
        "IT = None\ndef get():\n    global IT\n    IT = IT or types.SimpleNamespace(gain=2)\n    return IT",
        "get().gain",
        "get().gain = 3",
    ),
    "a cached setting": ("get = functools.lru_cache(lambda: {'a': 2})", "get()['a']", "get()['a'] = 3"),
    "a cached property": (
        OBJECT.format("    it = functools.cached_property(lambda _: 2)"),
        "config.it",
        "config.it = 3",
    ),
    "a hidden method": (OBJECT.format("    def get(self): return 2"), "config.get()", "config.get = lambda: 3"),
    "a class's new field": (OBJECT.format(""), "getattr(config, 'more', 2)", "Config.more = 3"),
    "a thread's own": ("mine = threading.local()", "getattr(mine, 'gain', 2)", "mine.gain = 3"),
    "a module's children": ("net = torch.nn.Sequential(torch.nn.ReLU())", "len(net) + 1", "net.append(net[0])"),
    "a weight's dtype": (
        "net = torch.nn.Linear(1, 1).half()",
        "2 + (net.weight.dtype == torch.float32)",
        "net.float()",
    ),
    "a tensor's size": ("X = torch.ones(2)\nget = lambda: X.shape[0]", "get()", "X = torch.ones(3)"),
    "a tensor's data": ("X = torch.ones(40)", "int(X.sum()) - 38", "X[0] = 2"),
    "a large table": ("TABLE = {n: [2] for n in range(40)}", "TABLE[len('a')][0]", "TABLE[1][0] = 3"),
    "a helper's row": (
        "TABLE = {}\nget = lambda n: TABLE[n] if n in TABLE else 2",
        "get(0) * 0 + get(1)",
        "TABLE[1] = 3",
    ),
    "the environment": ("", "int(os.environ.get('A_GAIN', '2'))", "patch.setenv('A_GAIN', '3')"),
}


@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
@pytest.mark.parametrize(("define", "read", "change"), READS.values(), ids=READS)
def test_a_change_in_what_was_read_traces_again(load, monkeypatch, style, define, read, change):
    module = load(HEAD + define + style.format(read), settings=ModuleType("settings"), patch=monkeypatch)
    first = module.build.compile()
    assert first.stored == 2 and module.build.compile() is first
    exec(change, vars(module))
    second = module.build.compile()
    assert second.stored == 3 and module.build.compile() is second
    assert module.build.kernels == [second]


# What is defined, how a kernel reads 2 from it, and a change that is to cost no trace.
UNREAD = {
    "a weight's data": ("net = torch.nn.LayerNorm(2)", "int(net.weight.shape[0])", "torch.nn.init.zeros_(net.weight)"),
    "another axis": ("X = torch.ones(1, 2)\nget = lambda: X.shape[-1]", "get()", "X = torch.cat([X, X])"),
    "an array's data": ("X = np.ones(2)", "X.shape[0]", "X += 1"),
    "another row": ("ROWS = {}\nget = lambda m, n: ROWS.get((m, n), {'a': 2})", "get(1, 2)['a']", "ROWS[2, 1] = 0"),
}


@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
@pytest.mark.parametrize(("define", "read", "change"), UNREAD.values(), ids=UNREAD)
def test_a_change_beside_what_was_read_costs_no_trace(load, capsys, style, define, read, change):
    module = load(HEAD + define + style.format(f"print('traced') or {read}"))
    first = module.build.compile()
    assert first.stored == 2 and capsys.readouterr().out
    exec(change, vars(module))
    assert module.build.compile() is first and not capsys.readouterr().out


@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
def test_kernels_are_reused_and_a_restless_value_is_named(load, style):
    module = load(HEAD + "GAIN, STEP = 2, 0" + style.format("GAIN + 0 * STEP"))
    kernels = [module.build.compile() for module.GAIN in (2, 3, 2, 3)]
    assert [it.stored for it in kernels] == [2, 3, 2, 3] and kernels[:2] == kernels[2:]
    with pytest.warns(pytile.PerformanceWarning, match="STEP"):
        later = {module.build.compile() for module.STEP in range(10)}
    assert later == {kernels[1]}


@pytest.mark.parametrize("future", ["", "from __future__ import annotations\n"])
def test_macros_and_annotations_are_followed(load, future):
    text = """
        GAIN, DTYPE = 2, "int32"
        @T.macro
        def put(Y):
            Y[0] = GAIN
        @pytile.jit
        def eager(Y):
            Y: T.Tensor((1,), DTYPE)
            with T.Kernel(1):
                put(Y)
        def define():
            @T.prim_func
            def main(Y: T.Tensor((1,), DTYPE)):
                with T.Kernel(1):
                    put(Y)
            return main
        lazy = pytile.jit(lambda: define())
    """
    module = load(future + HEAD + textwrap.dedent(text))
    for gain, dtype in (2, "int32"), (3, "int32"), (3, "int64"):
        module.GAIN, module.DTYPE = gain, dtype
        for kernel in module.eager.compile(), module.lazy():
            assert (kernel.stored, kernel.prim_func.params[0].dtype) == (gain, dtype)


@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
def test_what_was_not_read_or_is_the_traces_own_changes_nothing(load, style):
    define = "TABLE, LOG, SCALE = {'gain': 2, 'step': 0}, [], [1000.5]\n" + OBJECT.format("")
    read = "TABLE['gain'] * (lambda it: it.gain)(config) + int(sum(SCALE)) + arg"
    module = load(HEAD + define + style.format(read).replace("None):\n", "None):\n    LOG.append(arg)\n"))
    kernels = [module.build.compile(arg=n) for n in (1, 2)]
    module.TABLE["step"], module.config.step, module.SCALE = 1, 1, [float("1000.5")]
    assert [module.build.compile(arg=n) for n in (1, 2)] == kernels


@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
def test_only_the_row_of_a_table_that_an_argument_picks_is_checked(load, style):
    text = HEAD + "ROWS, PAIRS = [2, 5], {(0, 0): 0}" + style.format("ROWS[arg] + PAIRS.get((arg, arg), 0)")
    module = load(text)
    first = module.build.compile(arg=0)
    module.ROWS[1], module.PAIRS[1, 1] = 6, 1
    assert module.build.compile(arg=0) is first
    module.PAIRS[0, 0] = 1
    assert module.build.compile(arg=0).stored == 3
    module = load(text.replace("None):\n", "None):\n    arg += 1\n"))
    module.build.compile(arg=0)
    module.ROWS[1] = 6
    assert module.build.compile(arg=0).stored == 6


@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
def test_an_import_in_the_body_is_followed(load, monkeypatch, style):
    monkeypatch.setitem(sys.modules, "my_settings", settings := ModuleType("my_settings"))
    text = HEAD + style.format("GAIN").replace("None):\n", "None):\n    from my_settings import GAIN\n")
    build = load(text).build
    for settings.GAIN in 2, 3:
        assert build.compile().stored == settings.GAIN


class Plain:
    def __init__(self, gain):
        self.gain = gain


class Careless(Plain):
    def __eq__(self, other):
        return True

    def __hash__(self):
        return 0


@dataclass
class Record:
    taps: list = field(default_factory=list)

    def __post_init__(self):
        self.gain = 2


@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
def test_static_arguments_are_told_apart(load, style):
    build = load(HEAD + style.format("arg.gain")).build
    for arg in Plain(2), Careless(2), Record():
        assert build.compile(arg=arg).stored == 2
        arg.gain = 3
        assert build.compile(arg=arg).stored == 3
    assert [build.compile(arg=Careless(n)).stored for n in (4, 5)] == [4, 5]
    build = load(HEAD + style.format("len(repr(arg))")).build
    for arg in 1, 1.0, True, 0.0, -0.0, (1,), (True,), {1: 0}, {1.0: 0}, 0j, -0j, range(0), range(10, 10):
        assert build.compile(arg=arg).stored == len(repr(arg))


@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
def test_a_body_changes_only_its_own_copy(load, style):
    build = load(HEAD + style.format("last").replace("None):\n", "None):\n    last = arg.taps.pop()\n")).build
    arg = Record([1, 2])
    assert build.compile(arg=arg).stored == 2
    assert arg.taps == [1, 2]
    arg.child = Record([arg])
    assert build.compile(arg=arg).stored == 2


def test_a_list_that_is_changed_later_reaches_no_other_call(arch):
    @pytile.jit(target=arch.target)
    def affine(X, taps):
        N = T.const("N")
        X: T.Tensor((N,), "int32")
        Y = T.empty((N,), "int32")
        with T.Kernel(1, threads=64):
            for i in T.Parallel(N):
                Y[i] = X[i] * taps[0] + taps[1] + offset
        return Y

    taps, offset, x = [2, 1], 0, torch.randint(100, (16,), dtype=torch.int32, device=arch.device)
    affine.get_tir(x[:8], taps)
    taps[0] = 100
    assert torch.equal(affine(x, [2, 1]), x * 2 + 1)
    offset = 7
    assert torch.equal(affine(x, [2, 1]), x * 2 + 8)


NESTED = """
def define(n):
    @T.prim_func
    def main(Y: T.Tensor((n,), "int32")):
        with T.Kernel(1):
            Y[0] = 2
    return main
"""


def edit(module, old, new):
    with open(module.__file__, "r+") as file:
        text = file.read()
        file.seek(0)
        file.write(text.replace(old, new))
    linecache.checkcache()


@pytest.mark.parametrize("new", ["= 3", "= 777", "= (", "=\\\n 3"])
def test_a_file_that_is_edited_after_import_changes_nothing(load, new):
    module = load(HEAD + NESTED + "build = pytile.jit(lambda n: define(n))" + STYLES["eager"].format(2))
    edit(module, "= 2", new)
    assert module.build.compile().stored == Traced(module.define(8)).stored == 2


@pytest.mark.parametrize(("old", "new"), [("= 2", "= 3"), ("int32", "int64")])
def test_an_edit_is_refused_where_nothing_kept_the_source(load, old, new):
    module = load("from __future__ import annotations\n" + HEAD + NESTED)
    edit(module, old, new)
    with pytest.raises(pytile.CompileError, match="has changed since it was imported"):
        module.define(8)


def test_an_edit_elsewhere_in_the_file_is_harmless(load):
    module = load(HEAD + NESTED + "OTHER = 1\n")
    edit(module, "OTHER = 1", "OTHER = 10")
    assert Traced(module.define(8)).stored == 2
