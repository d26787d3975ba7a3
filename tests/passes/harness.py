"""Runs the passes on a tiny kernel as far as the one under test. Nothing is emitted, built or simulated."""

from contextlib import suppress
from typing import NamedTuple

import pytest

from pytile import passes
from pytile.emit.sizes import size_facts
from pytile.errors import CompileError, located
from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.function import Kernel
from pytile.ir.printing import kernel_text
from pytile.ir.statements import For, Let, Split
from pytile.ir.walk import named_buffers, statements, subexpressions
from pytile.passes.invariants import Watch
from pytile.passes.options import Options
from pytile.passes.place import Setting
from pytile.targets import TARGETS


class Outcome(NamedTuple):
    before: Kernel
    after: Kernel


def setting_for(function, target="sm_80", **options):
    """`target` is a name or a Target, and `options` are fields of Options."""
    target = TARGETS[target] if isinstance(target, str) else target
    return Setting(target, Options(**options), size_facts(function, {}), function.may_overlap)


def run_pass(step, function, target="sm_80", **options):
    """The IR of the function's only kernel on either side of one pass. The verifier checks it after every pass."""
    *_, before, after = _history(passes.PASSES[: passes.PASSES.index(step) + 1], function, target, options)
    return Outcome(before, after)


def leaves_alone(step, function, target="sm_80", **options):
    before, after = run_pass(step, function, target, **options)
    return kernel_text(before) == kernel_text(after)


def refusal(step, function, target="sm_80", **options):
    """The message of the error that this pass, and no earlier one, must raise."""
    *_, before = _history(passes.PASSES[: passes.PASSES.index(step)], function, target, options)
    with pytest.raises(CompileError) as caught:
        step(before, setting_for(function, target, **options))
    return str(caught.value)


def _history(steps, function, target, options):
    (kernel,), setting = function.kernels, setting_for(function, target, **options)
    history, watch, done = [kernel], Watch(kernel, setting), []
    with located(kernel.location):
        for step in steps:
            history.append(step(history[-1], setting))
            done.append(step.__name__)
            watch.check(history[-1], done, ends_phase=False)
    return history


def every(kind, where, **fields):
    """The statements of a kind, at any depth of a kernel, a block or a statement, that have these fields' values."""
    found = (stmt for stmt in statements(_block(where)) if isinstance(stmt, kind))
    return [stmt for stmt in found if all(getattr(stmt, name) == value for name, value in fields.items())]


def only(kind, where, **fields):
    found = every(kind, where, **fields)
    assert len(found) == 1, f"expected one {kind} with {fields}, and found {len(found)}"
    return found[0]


def kinds(where):
    """The types of the statements of a kernel or a block, in order, without those nested in them."""
    return [type(stmt) for stmt in _block(where)]


def buffer(name, where):
    """The one buffer of this name that a kernel, a block or a statement uses."""
    (found,) = (it for it in named_buffers(*_block(where)) if it.name == name)
    return found


def parts(kind, where):
    """The expressions of a kind, in all the statements of a kernel, a block or a statement."""
    return [part for stmt in statements(_block(where)) for part in subexpressions(stmt) if isinstance(part, kind)]


def runs(wanted, kernel, known=()):
    """The integer variables' values each time that a thread of block 0 reaches a statement.

    `known` gives values to other variables. The conditions and counts on the way must be index arithmetic.
    """

    def follow(block, values):
        for stmt in block:
            if stmt is wanted:
                yield dict(values)
            elif isinstance(stmt, Let):
                with suppress(LookupError):
                    values[stmt.var] = evaluate(stmt.value, values)
            elif wanted not in statements((stmt,)):
                continue
            elif isinstance(stmt, For):
                for count in range(evaluate(stmt.extent, values)):
                    yield from follow(stmt.body, values | {stmt.var: count})
            elif isinstance(stmt, Split):
                yield from follow(stmt.lower if values[kernel.thread] < stmt.boundary else stmt.upper, values)
            else:
                yield from follow(stmt.then if evaluate(stmt.condition, values) else stmt.otherwise, values)

    start = dict.fromkeys(kernel.blocks, 0) | dict(known)
    return [it for thread in range(kernel.threads) for it in follow(kernel.body, start | {kernel.thread: thread})]


def threads_at(stmt, kernel):
    return sorted({values[kernel.thread] for values in runs(stmt, kernel)})


def _block(where):
    return where.body if isinstance(where, Kernel) else tuple(where) if isinstance(where, tuple | list) else (where,)
