"""A program's small temporaries are allocated once, not in every call.

That spares the calls, and the memory stays in the cache of the core that last wrote it.
"""

import ast
from collections.abc import Callable
from typing import Any

_ROOM = 1 << 24  # bytes for each program, of which no temporary takes over half of what is left


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _escaping(body: list[ast.stmt]) -> set[str]:
    """What the function returns or makes an input's own memory (`weight.data = ...`), and all that those could view."""
    names = _names(body[-1])
    for statement in body:
        if any(isinstance(node, ast.Attribute) and node.attr == "set_" for node in ast.walk(statement)):
            names |= _names(statement)
    for statement in reversed(body):
        if isinstance(statement, ast.Assign) and any(_names(target) & names for target in statement.targets):
            names |= _names(statement.value)
    return names


def hoisted(function: ast.FunctionDef, scope: dict[str, Any], makers: set[str]) -> tuple[Callable[..., Any], list[Any]]:
    """`function`, which is straight-line code, with its calls of `makers` on constants already made; and those."""
    scope, room, body = dict(scope), _ROOM, []
    escaping = _escaping(function.body)
    made: set[str] = set()
    for statement in function.body:
        match statement:
            case ast.Delete([ast.Name(name)]) if name in made:
                continue
            case ast.Assign([ast.Name(name)], value) if name not in escaping and _is_fixed(value, made, makers):
                tensor = eval(ast.unparse(value), scope)
                size = 0 if _names(value) & made else tensor.untyped_storage().nbytes()
                if 2 * size <= room:
                    scope[name], room = tensor, room - size
                    made.add(name)
                    continue
        body.append(statement)
    function.body = body
    exec(ast.unparse(function), scope)
    return scope[function.name], [scope[name] for name in made]


def _is_fixed(value: ast.expr, made: set[str], makers: set[str]) -> bool:
    match value:
        case ast.Name(name):
            return name in made
        case ast.Call(ast.Name(maker)):
            return maker in makers and _names(value) <= {maker, "torch", *made}
    return False
