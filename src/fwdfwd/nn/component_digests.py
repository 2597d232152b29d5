"""Digests of a custom part's code, with the helper functions and constants that it uses.

The "source" digest is of syntax trees, so it ignores comments, formatting and the Python version.
Code typed at a prompt has no source, so there is also a bytecode digest for this Python version.
Both are part of the run format: stored runs are rejected if their definition changes.
"""

import ast
import contextlib
import dis
import enum
import functools
import hashlib
import inspect
import linecache
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn

# Their code is identified by name, so that an upgrade does not invalidate a run.
LIBRARIES = {"fwdfwd", "numpy", "scipy", "sklearn", "torch", *sys.stdlib_module_names}
IGNORED_FIELDS = {"annotation", "ctx", "decorator_list", "kind", "returns", "type_comment"}
IGNORED_OPCODES = {"EXTENDED_ARG", "NOP", "PUSH_NULL"}
MUTATING_METHODS = {"append", "clear", "extend", "insert", "pop", "setdefault", "update"}
# Options that change a stock module's output, but neither its repr nor its tensors' shapes.
HIDDEN_OPTIONS: dict[type, tuple[str, ...]] = {
    nn.MultiheadAttention: ("num_heads", "batch_first", "dropout", "add_zero_attn"),
    nn.TransformerEncoderLayer: ("norm_first", "activation"),
    nn.TransformerDecoderLayer: ("norm_first", "activation"),
    nn.RNN: ("nonlinearity",),
}
SCALARS = type(None), bool, int, float, complex, str, bytes, range, slice, torch.dtype


class SourceUnavailableError(Exception):
    """A function has no source file, or the file was edited after it was imported."""


def compute_digests(part: Any) -> dict[str, str]:
    """Return the available SHA-256 digests of `part` by their kind, the preferred kind first."""
    module_name = getattr(getattr(part, "func", part), "__module__", None) or ""
    digests = {}
    for kind in "source", f"bytecode-{sys.implementation.cache_tag}":
        describer = _Describer(module_name.partition(".")[0], uses_source=kind == "source")
        with contextlib.suppress(SourceUnavailableError):
            describer.describe(part)  # The first pass finds all state_names.
            digests[kind] = hashlib.sha256(ascii(describer.describe(part)).encode()).hexdigest()
    return digests


@dataclass
class _Describer:
    """Converts objects to nested lists of literals, with no addresses, paths or line numbers.

    `state_names` are the variables and attributes that the code modifies, such as a call counter.
    Their values are excluded.
    """

    package: str
    uses_source: bool
    state_names: set[str] = field(default_factory=set)
    ancestor_ids: list[int] = field(default_factory=list)

    def describe(self, value: Any) -> object:
        if id(value) in self.ancestor_ids:
            return "recursive"
        self.ancestor_ids.append(id(value))
        description = self._describe_value(value)
        self.ancestor_ids.pop()
        return description

    def _describe_value(self, value: Any) -> object:
        if isinstance(value, np.generic | enum.Enum):
            return self.describe(value.value if isinstance(value, enum.Enum) else value.item())
        if isinstance(value, SCALARS):
            return value
        if isinstance(value, tuple):
            return [self.describe(item) for item in value]
        if isinstance(value, list | dict | set | frozenset | np.ndarray | torch.Tensor):
            # Without source, state_names is incomplete, and a container may be state.
            return self._describe_container(value) if self.uses_source else "container"
        if isinstance(value, functools.partial):
            return self.describe((value.func, value.args, *sorted(value.keywords.items())))
        if isinstance(value, property):
            return self.describe(value.fget)
        if inspect.ismethod(value):
            return self.describe((value.__func__, value.__self__))
        if inspect.ismodule(value):
            return "module" if self._is_custom(value.__name__) else value.__name__
        if inspect.isfunction(value) and self._is_custom(value.__globals__.get("__name__")):
            return self._describe_function(value)
        if inspect.isclass(value):
            return self._describe_class(value)
        if hasattr(value, "__wrapped__"):
            return self.describe(value.__wrapped__)
        if self._is_custom(type(value).__module__) or isinstance(value, nn.Module):
            return self._describe_instance(value)
        return getattr(value, "__name__", "object")

    def _describe_container(self, value: Any) -> object:
        if isinstance(value, set | frozenset):
            return sorted(ascii(self.describe(item)) for item in value)
        if isinstance(value, list | dict):
            return self.describe(tuple(value.items() if isinstance(value, dict) else value))
        return hashlib.sha256(ascii(value.tolist()).encode()).hexdigest()

    def _describe_function(self, function: FunctionType) -> object:
        code = function.__code__
        instructions = [item for inner in _walk_code(code) for item in dis.get_instructions(inner)]
        variables = {
            item.argval: function.__globals__[item.argval]
            for item in instructions
            if item.opname == "LOAD_GLOBAL" and item.argval in function.__globals__
        }
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell is empty.
                variables[name] = cell.cell_contents
        attributes = {i.argval for i in instructions if i.opname in ("LOAD_ATTR", "LOAD_METHOD")}
        for name, value in list(variables.items()):
            if inspect.ismodule(value) and self._is_custom(value.__name__):
                used_names = attributes & vars(value).keys()
                variables |= {f"{name}.{key}": vars(value)[key] for key in used_names}
        is_constructor = code.co_name in ("__init__", "__post_init__")
        self.state_names |= {
            item.argval
            for item in instructions
            if item.opname == "STORE_GLOBAL"
            or (item.opname == "STORE_DEREF" and item.argval in code.co_freevars)
            or (item.opname == "STORE_ATTR" and not is_constructor)
        }
        body = _describe_bytecode(code)
        if self.uses_source:
            definitions = _find_definitions(function)
            body = [_describe_syntax([node.args, node.body]) for node in definitions]
            if not is_constructor:
                self.state_names |= _find_mutated_names(definitions) & (attributes | {*variables})
        defaults = function.__defaults__, *sorted((function.__kwdefaults__ or {}).items())
        return [body, self.describe(defaults), self._describe_variables(variables)]

    def _describe_class(self, value: type) -> object:
        if not self._is_custom(value.__module__):
            return value.__name__
        members = {
            name: member
            for name, member in vars(value).items()
            if not name.startswith(("__", "_abc_")) or _is_written_method(member)
        }
        return [self.describe(value.__bases__), self._describe_variables(members)]

    def _describe_instance(self, value: object) -> object:
        attributes: dict[str, object] = {}
        if self._is_custom(type(value).__module__):
            attributes |= getattr(value, "__dict__", {})
        if isinstance(value, nn.Module):
            # Parameters and buffers are in the checkpoint.
            attributes = {key: attributes[key] for key in attributes.keys() - vars(nn.Module())}
            attributes |= dict(value.named_children())
            attributes["extra_repr"] = value.extra_repr()
            attributes |= {key: getattr(value, key) for key in HIDDEN_OPTIONS.get(type(value), ())}
        return [self.describe(type(value)), self._describe_variables(attributes)]

    def _describe_variables(self, variables: dict[str, Any]) -> object:
        names = sorted(name for name in variables if name.split(".")[-1] not in self.state_names)
        return [[name, self.describe(variables[name])] for name in names]

    def _is_custom(self, module_name: str | None) -> bool:
        """Return whether a module is the user's code, as opposed to an installed library."""
        package = (module_name or "").partition(".")[0]
        path = PurePath(getattr(sys.modules.get(package), "__file__", None) or "")
        is_installed = bool({"site-packages", "dist-packages"} & set(path.parts))
        is_own_package = package in (self.package, "__main__")
        return package not in LIBRARIES and (is_own_package or not is_installed)


def _is_written_method(member: object) -> bool:
    """Exclude the special methods that dataclasses and the interpreter generate."""
    if not inspect.isfunction(member):
        return False
    return member.__code__.co_name in ("__init__", "__post_init__", "__call__", "__getitem__") and (
        member.__code__.co_qualname == member.__qualname__
    )


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if inspect.iscode(constant):
            yield from _walk_code(constant)


def _describe_bytecode(code: CodeType) -> list[object]:
    """Exclude what depends on line breaks, or on whether the same file imports a name."""
    description: list[object] = []
    for item in dis.get_instructions(code):
        argument = None if item.opcode in dis.hasjrel else item.argval
        if inspect.iscode(argument):
            argument = _describe_bytecode(argument)
        elif isinstance(argument, frozenset):
            argument = sorted(map(ascii, argument))
        if item.opname not in IGNORED_OPCODES:
            description.append([item.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument])
    return description


def _find_definitions(function: FunctionType) -> list[ast.FunctionDef | ast.Lambda]:
    """Return the definitions that start on the function's line: several only for lambdas."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        module_code = compile(tree, code.co_filename, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        raise SourceUnavailableError from None
    candidates = (c for c in _walk_code(module_code) if c.co_firstlineno == code.co_firstlineno)
    if _describe_bytecode(code) not in map(_describe_bytecode, candidates):
        raise SourceUnavailableError
    return [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and [*getattr(node, "decorator_list", []), node][0].lineno == code.co_firstlineno
    ]


def _describe_syntax(node: object) -> object:
    """Like `ast.dump`, without docstrings, annotations, or the empty fields that versions add."""
    if isinstance(node, list):
        return [_describe_syntax(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.JoinedStr):  # Some versions insert empty strings.
        return [_describe_syntax(item) for item in node.values if getattr(item, "value", 0) != ""]
    if not isinstance(node, ast.AST):
        return node
    fields = {
        name: _describe_syntax(value)
        for name, value in ast.iter_fields(node)
        if name not in IGNORED_FIELDS and value not in (None, [])
    }
    return [type(node).__name__, sorted(fields.items())]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _find_mutated_names(definitions: list[ast.FunctionDef | ast.Lambda]) -> set[str]:
    """Return the names `x` in statements such as `x[key] = value` and `x.append(value)`."""
    names = set()
    for node in (node for definition in definitions for node in ast.walk(definition)):
        if isinstance(node, ast.Subscript | ast.Attribute) and _is_mutation(node):
            target = node.value
            while isinstance(target, ast.Subscript):
                target = target.value
            names.add(getattr(target, "id", None) or getattr(target, "attr", ""))
    return names


def _is_mutation(node: ast.Subscript | ast.Attribute) -> bool:
    if isinstance(node, ast.Subscript):
        return not isinstance(node.ctx, ast.Load)
    return node.attr in MUTATING_METHODS or node.attr.endswith("_")  # PyTorch's in-place methods.
