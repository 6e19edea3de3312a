"""Finds the local modules that a user's Python file imports, so that they can be part of a key."""

import ast
from pathlib import Path

from kdpipe.files import digest_of, file_digest


def imports_digest(path: Path) -> str:
    return digest_of([file_digest(file) for file in local_imports(path)])


def local_imports(path: Path) -> list[Path]:
    """Files beside or below `path` that it imports, directly or through each other."""
    found: list[Path] = [path]
    for file in found:
        try:
            nodes = list(ast.walk(ast.parse(file.read_bytes())))
        except (SyntaxError, ValueError):
            continue  # running the file will say what is wrong with it
        for node in nodes:
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                place = file.parents[min(level, len(file.parents)) - 1] if level else path.parent
                for part in filter(None, f"{module}.{alias.name}".split(".")):
                    place = place / part
                    options = (place.with_suffix(".py"), place / "__init__.py")
                    found += [option for option in options if option not in found and option.is_file()]
    return found[1:]
