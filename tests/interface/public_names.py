"""Prints every public name, signature, setting and flag. Its output is public_names.txt."""

import dis
import inspect
import re
import typing
from importlib import import_module
from itertools import pairwise

import click

import rankmesh as rm
import rankmesh.array as ra
from rankmesh import settings
from rankmesh.cli.commands import commands as group

PACKAGES = [
    *("rankmesh", "rankmesh.array", "rankmesh.autograd", "rankmesh.gradients"),
    *("rankmesh.torch", "rankmesh.MPI"),
]
# Only rankmesh makes these, so their constructors are not public.
MADE_FOR_USERS = (rm.Communicator, rm.Mesh, rm.Request, ra.ShardedArray, ra.Plan, rm.Relation)
PLUMBING = {
    *("__init__", "__new__", "__del__", "__repr__", "__str__", "__reduce__", "__reduce_ex__"),
    *("__init_subclass__", "__class_getitem__", "__subclasshook__", "__annotate__", "__replace__"),
    *(
        "__post_init__",
        "__getnewargs__",
        "__setattr__",
        "__delattr__",
        "__getstate__",
        "__setstate__",
    ),
}


def signature(function):
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            [keywords] = typing.get_args(parameter.annotation)
            parameters += [
                inspect.Parameter(name, parameter.KEYWORD_ONLY, default=...)
                for name in keywords.__annotations__
            ]
        elif parameter.name == "context" and not parameters:  # Of a builder, for its method.
            parameters.append(parameter.replace(name="self", annotation=parameter.empty))
        else:
            parameters.append(parameter.replace(annotation=parameter.empty))
    return re.sub(r"<[^=]*?>(?=[,)])", "...", str(inspect.Signature(parameters)))


def attributes(kind):
    """Those that its methods set, which the class itself does not show."""
    for method in filter(inspect.isfunction, vars(kind).values()):
        for before, step in pairwise(dis.get_instructions(method)):
            loaded = before.argval[-1:] if isinstance(before.argval, tuple) else (before.argval,)
            if step.opname == "STORE_ATTR" and loaded == ("self",):
                yield step.argval


def members(kind, public):
    """Less those of a public base, which are listed there."""
    inherited = {base for each in kind.__mro__[1:] if each in public for base in each.__mro__}
    found = {}
    for base in reversed(kind.__mro__):
        if base in inherited or not base.__module__.startswith("rankmesh"):
            continue
        found |= dict.fromkeys([*attributes(base), *inspect.get_annotations(base)], "")
        for name in (each for each in vars(base) if not re.match("_[^_]", each)):
            value = getattr(kind, name, None)
            is_method = inspect.isroutine(value) and callable(value)
            if is_method and name not in PLUMBING:
                found[name] = signature(value)
            elif not name.startswith("_"):
                found[name] = ""
    return sorted(name + text for name, text in found.items() if not re.match("_[^_]", name))


def describe(package):
    module = import_module(package)
    values = {name: getattr(module, name) for name in sorted(module.__all__)}
    public = {value: name for name, value in values.items() if inspect.isclass(value)}
    for name, value in values.items():
        if not inspect.isclass(value):
            yield f"{package}.{name}{signature(value) if inspect.isfunction(value) else ''}"
            continue
        makers = value.__init__, value.__new__
        is_native = (
            value.__base__.__module__ == "rankmesh._native" and value.__base__.__text_signature__
        )
        is_made = is_native or any(map(inspect.isfunction, makers))
        is_made = is_made and not issubclass(value, MADE_FOR_USERS)
        bases = [
            public.get(base, base.__name__)
            for base in value.__mro__[1:]
            if base in public or (base.__module__ == "builtins" and base is not object)
        ]
        line = f"{package}.{name}{signature(value) if is_made else ''}"
        yield " is a ".join([line, ", ".join(bases)]) if bases else line
        yield from (f"{package}.{name}.{member}" for member in members(value, public))


def commands():
    context = click.Context(group)
    for name in group.list_commands(context):
        for parameter in group.get_command(context, name).params:
            yield f"rankmesh {name} {' '.join(parameter.opts + parameter.secondary_opts)}"


if __name__ == "__main__":
    for package in PACKAGES:
        print(*describe(package), sep="\n")
    print(*(f"setting {k}={v!r}" for k, v in settings.Settings._field_defaults.items()), sep="\n")
    print(*commands(), sep="\n")
