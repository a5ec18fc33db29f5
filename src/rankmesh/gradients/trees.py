"""The names of gradients."""

from typing import TypeAlias

from rankmesh.buffers.trees import Names, Path, name_path, plain_key

Name: TypeAlias = "str | int | tuple[Name, ...]"


def plain_name(name: object) -> Name:
    """An equal name of built-in types, which any checkpoint can hold."""
    plain: Name = plain_key(name)
    if isinstance(plain, tuple):
        return tuple(map(plain_name, plain))
    if isinstance(plain, str | int):
        return plain
    raise TypeError(
        f"a gradient's name must be a string, an integer or a tuple of those, not {name!r:.80}"
    )


def name_at(path: Path) -> object:
    """Its key if it is at the top, and otherwise the tuple of keys to it."""
    return path[0] if len(path) == 1 else path


def names_in_pytrees(leaves: list[tuple[Path, object]]) -> str:
    """Those of children that are matched by position, which the ranks must have in one order."""
    paths = (path for path, _ in leaves if path and isinstance(path[-1], Names))
    return ", ".join(sorted(map(name_path, paths)))
