"""Changes to a program's text: cutting a statement out, and shrinking it while something stays true."""

import ast
from collections.abc import Callable, Iterator

from .program import Program
from .reference import Invalid, interpret

Edit = Callable[[], object]  # changes a tree in place
_BUILT_IN = ("T", "range", "sum")
_NOT_ARITHMETIC = ("alloc", "atomic", "reduce", "cum", "ptx_", "access_ptr", "final", "reshape", "annot", "gemm", "app")


def without_line(source: str, line: int) -> str:
    tree = ast.parse(source)
    for block in _blocks(tree):
        block[:] = [stmt for stmt in block if stmt.lineno != line]
    return tidied(tree)


def tidied(tree: ast.Module) -> str:
    """The text, less the statements and parameters that nothing needs or that lack what they need."""
    while _drop_loose_statements(tree):
        pass
    *header, function = tree.body
    used = _names(function.body, ast.Load)
    function.args.args = [param for param in function.args.args if _is_needed(param, used)]
    declared = _names([function], ast.Load) | {param.arg for param in function.args.args}
    for line in header[1:]:
        if line.targets[0].id == "VALUES":
            values = {name: value for name, value in ast.literal_eval(line.value).items() if name in declared}
            line.value = ast.parse(repr(values)).body[0].value
    settings = [line for line in header[1:] if line.targets[0].id.isupper() or line.targets[0].id in declared]
    params = "".join(f"    {ast.unparse(param)},\n" for param in function.args.args)
    body = "".join(f"    {line}\n" for stmt in function.body for line in ast.unparse(stmt).splitlines())
    head = "".join(f"{ast.unparse(line)}\n" for line in settings)
    return f"{ast.unparse(header[0])}\n\n{head}\n\n@T.prim_func\ndef main(\n{params}):\n{body}".replace("'", '"')


def _is_needed(param: ast.arg, used: set[str]) -> bool:
    return param.arg in used or bool(_names([param.annotation], ast.Load) & used - {"T"})


def _names(nodes: list[ast.AST], context: type) -> set[str]:
    found = (node for root in nodes for node in ast.walk(root))
    return {node.id for node in found if isinstance(node, ast.Name) and isinstance(node.ctx, context)}


def _blocks(tree: ast.Module) -> list[list[ast.stmt]]:
    owners = [node for node in ast.walk(tree.body[-1]) if isinstance(node, ast.With | ast.For | ast.While | ast.If)]
    return [block for node in owners for block in (node.body, getattr(node, "orelse", [])) if block]


def _drop_loose_statements(tree: ast.Module) -> bool:
    function = tree.body[-1]
    used, dropped = _names(function.body, ast.Load), []

    def sweep(block: list[ast.stmt], known: set[str]) -> None:
        for stmt in list(block):
            if isinstance(stmt, ast.FunctionDef):  # a macro uses only its parameters
                known.add(stmt.name)
                if stmt.name not in used:
                    block.remove(stmt)
                continue
            inner = [getattr(stmt, part, []) for part in ("body", "orelse")]
            head = [node for node in ast.iter_child_nodes(stmt) if not isinstance(node, ast.stmt)]
            params = {node.arg for root in head for node in ast.walk(root) if isinstance(node, ast.arg)}
            bound, needs = _names(head, ast.Store), _names(head, ast.Load) - params
            for part in inner:
                sweep(part, known | bound)
            if isinstance(stmt, ast.If) and not stmt.body and stmt.orelse:
                stmt.test, stmt.body, stmt.orelse = ast.UnaryOp(ast.Not(), stmt.test), stmt.orelse, []
            is_empty = hasattr(stmt, "body") and not stmt.body and block is not function.body
            if isinstance(stmt, ast.AugAssign):
                needs |= bound
            if is_empty or not needs <= known or (isinstance(stmt, ast.Assign) and bound - used):
                block.remove(stmt)
                dropped.append(stmt)
            elif isinstance(stmt, ast.Assign):
                known |= bound

    sweep(function.body, {*_BUILT_IN, *(param.arg for param in function.args.args), *_names(tree.body[:-1], ast.Store)})
    for kernel in function.body:
        kernel.body = kernel.body or [ast.Pass()]
    return bool(dropped)


def _cuts(tree: ast.Module) -> Iterator[Edit]:
    """Runs of statements, long ones first, and later ones before the earlier ones that they need."""
    for length in (8, 3, 1):
        for block in _blocks(tree):
            for start in range(len(block) - length, -1, -length):
                yield lambda block=block, run=slice(start, start + length): block.__delitem__(run)


def _unwrappings(tree: ast.Module) -> Iterator[Edit]:
    def unwrap(block: list[ast.stmt], stmt: ast.stmt, inner: list[ast.stmt]) -> None:
        counters = _names([stmt.target], ast.Store) if isinstance(stmt, ast.For) else set()
        for holder, key, node in _operands(stmt):
            if isinstance(node, ast.Name) and node.id in counters:
                holder[key] = ast.Constant(0)
        block[block.index(stmt) : block.index(stmt) + 1] = inner

    for block in _blocks(tree):
        for stmt in block:
            has_jumps = any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(stmt))
            if isinstance(stmt, ast.If) or (isinstance(stmt, ast.For) and not has_jumps):
                for inner in filter(None, (stmt.body, stmt.orelse)):
                    yield lambda block=block, stmt=stmt, inner=inner: unwrap(block, stmt, inner)


def _operands(root: ast.AST) -> list[tuple[dict | list, str | int, ast.expr]]:
    """Each expression, after the container and key that hold it."""
    found = []
    for node in ast.walk(root):
        for name, held in ast.iter_fields(node):
            holders = [(held, at) for at in range(len(held))] if isinstance(held, list) else [(vars(node), name)]
            found += [(holder, key, holder[key]) for holder, key in holders if isinstance(holder[key], ast.expr)]
    return found


def _simplifications(tree: ast.Module) -> Iterator[Edit]:
    for line in tree.body[1:-1]:
        if line.targets[0].id == "UNALIGNED":
            yield line.value.elts.clear
        if line.targets[0].id == "PASS_CONFIGS":
            for at in range(len(line.value.keys)):
                yield lambda configs=line.value, at=at: (configs.keys.pop(at), configs.values.pop(at))
    for kernel in tree.body[-1].body:
        for holder, key, node in _operands(ast.Module(kernel.body, [])):
            for simpler in _simpler(node) if key not in ("iter", "func") else ():
                yield lambda holder=holder, key=key, simpler=simpler: holder.__setitem__(key, simpler)


def _simpler(node: ast.expr) -> list[ast.expr]:
    match node:
        case ast.BinOp(left, _, right) | ast.IfExp(_, left, right) | ast.BoolOp(_, [left, right]):
            return [left, right]
        case ast.UnaryOp(_, operand) if not isinstance(operand, ast.Constant):
            return [operand]
        case ast.Call(ast.Attribute(_, name), args) if not name.startswith(_NOT_ARITHMETIC):
            scalars = [] if name in ("copy", "fill", "clear") else args
            return [arg for arg in scalars if not isinstance(arg, ast.Constant)]
    return []


def is_valid(source: str) -> bool:
    try:
        interpret(Program(source))
    except Invalid:
        return False
    return True


def shrink(source: str, still_fails: Callable[[str], bool]) -> str:
    """Tries each edit in turn, and keeps those that leave a valid program that still fails."""
    tried = {source}
    for edits in (_cuts, _unwrappings, _simplifications, _cuts):
        position = 0
        while position < len(candidates := list(edits(tree := ast.parse(source)))):
            candidates[position]()
            smaller = tidied(tree)
            if smaller not in tried and is_valid(smaller) and still_fails(smaller):
                source = smaller
            else:
                position += 1
            tried.add(smaller)
    return source
