"""Checks every fragment access against the layouts. Accesses to another thread's elements go through shared memory."""

from collections import defaultdict
from dataclasses import field, replace
from functools import cached_property

from pytile.analysis.uniformity import Uniformity, is_scalar
from pytile.errors import CompileError, warn_slow
from pytile.ir.effects import own_accesses, read, written
from pytile.ir.expressions import Buffer, Var, View
from pytile.ir.function import Kernel
from pytile.ir.liveness import Liveness
from pytile.ir.records import record
from pytile.ir.statements import Atomic, Block, For, Gemm, If, Invoke, Let, Loop, Parallel, Reduce, Stmt, TmemCopy
from pytile.ir.walk import bound_by, is_collective, jumps, loads, redirect, statements, variables
from pytile.layout import Layout
from pytile.passes.build import copy_loop, temporary
from pytile.passes.layout.ownership import ThreadMapping
from pytile.passes.layout.propagation import reduced_layout
from pytile.passes.layout.sites import Site
from pytile.passes.layout.swizzles import natural_swizzle
from pytile.passes.normalize.operands import through_result
from pytile.passes.place import Place, Setting, rewrite, rewrite_inside, rewrite_kernel
from pytile.passes.tables import Use, uses
from pytile.targets.matrices import accumulator_layout, operand_layout
from pytile.targets.tcgen05 import moved_layout

_LARGEST_KEPT = 2048  # bytes of a copy that may take shared memory for a whole loop


def repair_layouts(kernel: Kernel, setting: Setting) -> Kernel:
    repair = _Repair(kernel)
    return replace(rewrite_kernel(kernel, setting, repair.change), layouts=repair.layouts, swizzles=repair.swizzles)


@record(frozen=False)
class _SerialLoop:
    """A loop, and the copies that are made before it of fragments that it only reads."""

    loop: For | Loop
    group: range  # the threads that run it
    staged: dict[Buffer, Buffer] = field(default_factory=dict)

    @cached_property
    def changed(self) -> set[Buffer]:
        return written(self.loop)


class _Repair:
    def __init__(self, kernel: Kernel) -> None:
        self.layouts, self.swizzles = dict(kernel.layouts), dict(kernel.swizzles)
        self._body, self._uniformity = kernel.body, Uniformity(kernel)
        self._loops: list[_SerialLoop] = []  # those that are open, outermost first
        results = (stmt for stmt in statements(kernel.body) if isinstance(stmt, Gemm | TmemCopy))
        self._accumulators = {(stmt.c if isinstance(stmt, Gemm) else stmt.dst).buffer for stmt in results}

    def change(self, stmt: Stmt, place: Place) -> Block | None:
        match stmt:
            case Parallel():
                return self._loop(stmt, place)
            case Gemm():
                return (stmt,) if stmt.is_tcgen05 else self._gemm(stmt, place)
            case TmemCopy():
                return self._tmem_copy(stmt, place)
            case Reduce():
                return self._reduce(stmt, place)
            case For() | Loop() if self._is_open(stmt):
                self._loops.append(around := _SerialLoop(stmt, place.group))
                stmt = rewrite_inside(stmt, place, self.change)
                self._loops.pop()
                return *(copy_loop(it, tile, self.layouts[it]) for it, tile in around.staged.items()), stmt
            case If(condition) if loads(condition) and self._is_open(stmt):
                taken = Let(Var("taken", condition.dtype), condition, location=stmt.location)
                return *self._scalar(taken, place), replace(
                    rewrite_inside(stmt, place, self.change), condition=taken.var
                )  # type: ignore[call-arg]
        return None if self._is_open(stmt) else self._scalar(stmt, place)

    def _is_open(self, stmt: Stmt) -> bool:
        """Whether repairs go inside it, not around it."""
        return is_collective(stmt) or (isinstance(stmt, If) and jumps(stmt) and stmt not in self._uniformity.divergent)

    def _gemm(self, gemm: Gemm, place: Place) -> Block:
        before: list[Stmt] = []
        after: list[Stmt] = []

        def as_needed(view: View, layout: Layout, is_result: bool) -> View:
            if self.layouts[view.buffer] == layout:
                return view
            if is_result and gemm.by_hand:
                cause = f"WGMMA cannot give {view.buffer.name} the layout that an annotation or another gemm has fixed"
                raise CompileError(cause, "remove the annotation, or use T.gemm")
            held = temporary(view.buffer, "fragment", view.extents)
            self.layouts[held] = layout
            before.append(copy_loop(view.buffer, held, layout))
            after.extend([copy_loop(held, view.buffer, self.layouts[view.buffer])] if is_result else [])
            return View.whole(held)

        c = as_needed(gemm.c, accumulator_layout(gemm, place.threads), is_result=True)
        in_registers = gemm.a.buffer.scope == "fragment"
        a = as_needed(gemm.a, operand_layout(gemm, place.threads), is_result=False) if in_registers else gemm.a
        return *self._checked(before, gemm, place), replace(gemm, a=a, c=c), *self._checked(after, gemm, place)

    def _tmem_copy(self, copy: TmemCopy, place: Place) -> Block:
        fragment = copy.sides[0].buffer
        if (layout := moved_layout(fragment, place.threads)) == self.layouts[fragment]:
            return (copy,)
        held = temporary(fragment, "fragment", fragment.shape)
        self.layouts[held], moved = layout, redirect(copy, {fragment: (held, ())})
        if fragment is copy.src.buffer:
            return *self._checked([copy_loop(fragment, held, layout)], copy, place), moved
        return moved, *self._checked([copy_loop(held, fragment, self.layouts[fragment])], copy, place)

    def _reduce(self, reduce: Reduce, place: Place) -> Block:
        layout = reduced_layout(reduce, self.layouts[reduce.src])
        if self.layouts[reduce.dst] == layout:
            return (reduce,)
        first, merge = through_result(reduce)
        self.layouts[first.dst] = layout
        return first, *self._checked([replace(merge, layout=self.layouts[reduce.dst])], reduce, place)

    def _checked(self, loops: list[Stmt], origin: Stmt, place: Place) -> Block:
        return rewrite(tuple(replace(loop, location=origin.location) for loop in loops), place, self.change)

    def _loop(self, loop: Parallel, place: Place) -> Block:
        assert loop.layout
        site, replicas = Site(loop, place), loop.layout.replicas
        missed, stores = site.missed(loop.layout, self.layouts), [use for use in site.fragments if use.writes]
        elsewhere = [use for use in missed if not site.holds(loop.layout, use, self.layouts[use.buffer])]
        self._refuse_serial_indexing(loop, elsewhere)
        # Replicated iterations would repeat side effects. With its fragments in shared memory, each runs once.
        in_memory = {use.buffer.root for use in (*site.memory, *missed)}
        is_impure = any(bound_by(it) and written(it) for it in statements(loop.body) if isinstance(it, Atomic | Invoke))
        updates_memory = in_memory & read(loop) & written(loop)
        if replicas > 1 and stores and (is_impure or updates_memory or self._writes_locals(loop)):
            missed += stores
        return self._through_shared(loop, missed, place)

    def _writes_locals(self, loop: Parallel) -> bool:
        """Whether it writes a thread's local variable that is read later, so that each iteration must run once."""
        own = {buffer for buffer in written(loop) if buffer.scope == "local"}
        return any(it in self._liveness.after[loop] and self._readers[it] - set(statements((loop,))) for it in own)

    @cached_property
    def _liveness(self) -> Liveness:
        return Liveness(self._body)

    @cached_property
    def _readers(self) -> dict[Buffer, set[Stmt]]:
        found = defaultdict(set)
        for stmt in statements(self._body):
            for access in (it for it in own_accesses(stmt) if not it.writes):
                found[access.buffer].add(stmt)
        return found

    def _refuse_serial_indexing(self, loop: Parallel, missed: list[Use]) -> None:
        # A loop that a pass made, to serialize iterations, is no mistake.
        serial = {stmt.var for stmt in statements(loop.body) if isinstance(stmt, For) and stmt.by_author}
        for use in missed:
            if use.buffer in self._accumulators and any(variables(index) & serial for index in use.plain_indices):
                raise CompileError(
                    f"a serial loop walks along {use.buffer.name}, "
                    "a thread-distributed fragment that a gemm has laid out",
                    "use T.reduce_sum or another reduction, or copy the fragment to shared memory first",
                )

    def _scalar(self, stmt: Stmt, place: Place) -> Block:
        mapping = ThreadMapping.for_all_threads(place)
        spread = [it for it in uses((stmt,), place) if it.buffer.scope == "fragment" and not is_scalar(it.buffer)]
        missed = [use for use in spread if use.writes or not mapping.holds(use, self.layouts[use.buffer])]
        if missed and jumps(stmt):
            raise CompileError(
                f"{missed[0].buffer.name} is spread over the threads, which may diverge at this break or continue",
                "keep it in shared memory",
            )
        return self._through_shared(stmt, missed, place)

    def _through_shared(self, stmt: Stmt, missed: list[Use], place: Place) -> Block:
        if not missed:
            return (stmt,)
        before, after, targets = [], [], {}
        sources, changed = read(stmt), written(stmt)
        for buffer in dict.fromkeys(use.buffer for use in missed):
            scratch = temporary(buffer, "shared", buffer.shape)
            if around := self._outermost_reader(buffer, place):
                scratch = around.staged.setdefault(buffer, scratch)
            elif buffer in sources or getattr(stmt, "overwrites", None) is not buffer:
                before.append(copy_loop(buffer, scratch, self.layouts[buffer]))
            if buffer in changed:
                after.append(copy_loop(scratch, buffer, self.layouts[buffer]))
            targets[buffer] = (scratch, ())
            if swizzle := natural_swizzle(scratch):
                self.swizzles[scratch] = swizzle
            cause = f"threads use elements of {buffer.name} that others hold"
            warn_slow(f"{cause}, so its {buffer.bytes} bytes pass through shared memory", stmt.location)
        return *before, redirect(stmt, targets), *after

    def _outermost_reader(self, fragment: Buffer, place: Place) -> _SerialLoop | None:
        """The outermost open loop in which a small fragment stays as it is."""
        if fragment.internal or fragment in self._accumulators or fragment.bytes > _LARGEST_KEPT:
            return None
        return next((it for it in self._loops if it.group == place.group and fragment not in it.changed), None)
