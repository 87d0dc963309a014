"""Which names a piece of code binds and which it lacks, without regard to scopes."""

import ast


def bound_by(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def unbound(tree: ast.Module) -> set[str]:
    used: set[str] = set()
    bound: set[str] = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name, ctx=ast.Load()):
                used.add(name)
            case ast.Name(id=name) | ast.arg(arg=name):
                bound.add(name)
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                bound.add(name)
            case ast.alias():
                bound.add(bound_by(node))
    return used - bound
