"""What a function does and which outside names it uses, read from its bytecode.

Bytecode is what really runs, even in a notebook or after a file was edited, and it leaves out
comments, layout and line numbers.
"""

import builtins
import dis
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from itertools import pairwise
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_LOCAL_LOADS = ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF")
_LOCAL_STORES = ("STORE_FAST", "STORE_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
#: Functions that import the module that their first argument names.
_IMPORTERS = ("import_module", "__import__")
#: Functions of the standard library that can reach code which no name in the caller points to.
_UNBOUNDED = ("eval", "exec", "globals", "locate", "resolve_name", "spec_from_file_location")
_UNBOUNDED_ATTRIBUTES = frozenset({"__globals__", "f_globals", "__subclasses__"})
_WRITE_MODES = ("w", "wb", "wt", "a", "ab", "at", "x", "xb", "xt")


@dataclass
class References:
    """What a function can reach outside itself."""

    #: The globals that it reads and the modules that it imports, by name.
    values: dict[str, object] = field(default_factory=dict)
    #: Every attribute name that it uses, and so may take from a module.
    attributes: set[str] = field(default_factory=set)
    #: The globals that it uses other than by taking an attribute.
    whole: set[str] = field(default_factory=set)
    #: The modules that it passes on or finds by name, so that any part of them may be used.
    open_modules: list[ModuleType] = field(default_factory=list)
    #: Each module that it takes an attribute from, with the attribute's name.
    taken: list[tuple[ModuleType, str]] = field(default_factory=list)
    #: The text in its constants.
    strings: set[str] = field(default_factory=set)


class _Instruction(NamedTuple):
    name: str
    argument: Any


def instructions(code: CodeType) -> list[object]:
    """The signature and instructions. Constants count only where used, which skips docstrings."""
    listing = [step for step in dis.get_instructions(code) if step.opname != "NOP"]
    pairs = [
        (step.opname, code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.arg)
        for step in listing
    ]
    # A class body stores its line number. Keys that were made on Python 3.13 include it.
    if sys.version_info >= (3, 14):
        for position, step in enumerate(listing):
            if (step.opname, step.argval) == ("STORE_NAME", "__firstlineno__"):
                pairs[position - 1] = ("LOAD_CONST", None)
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    return [signature, code.co_varnames, code.co_names, code.co_exceptiontable, pairs]


def references(function: FunctionType) -> References:
    """Find what a function uses, also from the functions and comprehensions inside it.

    Raises TypeError where that cannot be known without running it.
    """
    scanner = _Scanner(function)
    # The first pass finds the local variables that hold modules, which a loop may use above
    # the line that sets them.
    for _ in range(2):
        for code in _nested(function.__code__):
            scanner.scan(code)
        if not scanner.variables:
            break
    return scanner.found


def opens_to_read(function: FunctionType) -> bool:
    """Whether a function uses `open` in any way but with a constant mode that only writes."""
    for code in _nested(function.__code__):
        listing = list(dis.get_instructions(code))
        for position, step in enumerate(listing):
            names_open = step.opcode in dis.hasname and step.argval == "open"
            if names_open and not _has_write_mode(step, listing[position + 1 :]):
                return True
    return False


def _has_write_mode(load: dis.Instruction, later: Sequence[dis.Instruction]) -> bool:
    """Whether the function that ``load`` loads is called with a mode such as "w" or "ab"."""
    writes = False
    for step, following in pairwise(later):
        if "JUMP" in step.opname:
            return False
        if step.opname.startswith("CALL"):
            if _start_of(step) == _start_of(load):
                return writes
            writes = False  # That was an argument of another call.
        elif step.opname == "LOAD_CONST" and step.argval in _WRITE_MODES:
            writes = following.opname.startswith(("LOAD_", "KW_NAMES", "PRECALL", "CALL"))
    return False


def _start_of(step: dis.Instruction) -> tuple[int | None, int | None] | None:
    """The line and column at which a step's expression begins."""
    if step.positions is None:
        return None
    return step.positions.lineno, step.positions.col_offset


class _Scanner:
    """Follows each name in a function through the attributes that are taken from it."""

    def __init__(self, function: FunctionType) -> None:
        self.function, self.scope, self.found = function, function.__globals__, References()
        #: All that each local variable is known to be set to, by id.
        self.variables: dict[str, dict[int, object]] = {}

    def scan(self, code: CodeType) -> None:
        found, scope = self.found, self.scope
        found.attributes.update(code.co_names)
        if unbounded := _UNBOUNDED_ATTRIBUTES.intersection(code.co_names):
            raise TypeError(f"{self.function.__qualname__} uses {min(unbounded)}")
        for text in (constant for constant in code.co_consts if isinstance(constant, str)):
            # DataFrame.eval and query read a global that a string names as @name.
            found.values |= {
                name: scope[name] for name in re.findall(r"@(\w+)", text) if name in scope
            }
        listing = list(_listing(code))
        for position, (name, argument) in enumerate(listing):
            if name in _GLOBAL_LOADS and argument in scope:
                found.values[argument] = scope[argument]
                if listing[position + 1].name not in _ATTRIBUTE_LOADS:
                    found.whole.add(argument)
                self._follow(scope[argument], listing, position + 1)
            elif name == "LOAD_GLOBAL":
                self._follow(vars(builtins).get(argument), listing, position + 1)
            elif name in _LOCAL_LOADS:
                for value in list(self.variables.get(argument, {}).values()):
                    self._follow(value, listing, position + 1)
            elif name == "LOAD_CONST":
                found.strings.update(_strings(argument))
            elif name == "IMPORT_NAME":
                self._scan_import(listing, position)

    def _scan_import(self, listing: Sequence[_Instruction], position: int) -> None:
        level, names = listing[position - 2].argument, listing[position - 1].argument
        path = "." * level + listing[position].argument
        # `from package import name` may mean a submodule that is not loaded yet.
        inner = [f"{path.removesuffix('.')}.{name}" for name in names or ()]
        for name in (path, *inner):
            if module := self._import(name):
                self.found.values[f"import {name}"] = module
        if (module := self._import(path)) is None:
            return
        if names:
            for offset, name in enumerate(names):
                self.found.taken.append((module, name))
                self._follow(vars(module).get(name), listing, position + 2 * offset + 2)
        elif listing[position + 1].name == "IMPORT_FROM":  # import package.module as name
            stores = (k for k in range(position, len(listing)) if "STORE" in listing[k].name)
            self._follow(module, listing, next(stores))
        else:
            self._follow(self._import(path.partition(".")[0]), listing, position + 1)

    def _import(self, name: str) -> ModuleType | None:
        with suppress(ImportError):
            return import_module(name, self.scope.get("__package__"))
        return None

    def _follow(self, value: object, listing: Sequence[_Instruction], position: int) -> None:
        """Note what becomes of a value that was loaded just before ``position``."""
        while isinstance(value, ModuleType) and listing[position].name in _ATTRIBUTE_LOADS:
            attribute = listing[position].argument
            if attribute in ("__dict__", "__getattribute__"):
                break
            self.found.taken.append((value, attribute))
            value, position = vars(value).get(attribute), position + 1
        step, function = listing[position], _standard_name(value)
        finds_modules = value is sys.modules or function in _IMPORTERS
        if function in _UNBOUNDED:
            raise TypeError(f"{self.function.__qualname__} calls {function}()")
        if not (finds_modules or isinstance(value, ModuleType)):
            return
        if step.name in _LOCAL_STORES:
            self.variables.setdefault(step.argument, {})[id(value)] = value
        elif isinstance(value, ModuleType):
            self.found.open_modules.append(value)
        elif step.name != "CONTAINS_OP":
            if step.name in _ATTRIBUTE_LOADS and step.argument == "get":
                position += 1
            name = self._module_name(listing[position : position + 2])
            # __import__ returns the package, through which the module is then reached.
            names = [name, name.partition(".")[0]] if function == "__import__" else [name]
            self.found.open_modules += filter(None, map(self._import, names))

    def _module_name(self, arguments: Sequence[_Instruction]) -> str:
        """The name that some steps load, as the only argument of a call or a subscript."""
        (load, name), use = arguments[0], arguments[-1]
        if load == "LOAD_GLOBAL" and name != "__name__":
            name = self.scope.get(name)
        elif load != "LOAD_CONST":
            name = None
        is_only_argument = use.name in ("PRECALL", "CALL", "BINARY_SUBSCR") or use.argument == "[]"
        if not (isinstance(name, str) and is_only_argument):
            raise TypeError(f"{self.function.__qualname__} finds a module by a computed name")
        return name


def _strings(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, tuple | frozenset):
        for item in constant:
            yield from _strings(item)


def _standard_name(value: object) -> str | None:
    """The name of a function of the standard library."""
    if not isinstance(value, FunctionType | BuiltinFunctionType):
        return None
    package = (value.__module__ or "").partition(".")[0]
    return value.__name__ if package in sys.stdlib_module_names else None


def _listing(code: CodeType) -> Iterator[_Instruction]:
    """The instructions, less those that move no value, and with fused ones taken apart."""
    for step in dis.get_instructions(code):
        if "_FAST" in step.opname and isinstance(step.argval, tuple):
            for verb, name in zip(re.findall("LOAD|STORE", step.opname), step.argval, strict=True):
                yield _Instruction(f"{verb}_FAST", name)
        elif step.opname == "BINARY_OP":
            yield _Instruction(step.opname, step.argrepr)
        elif step.opname not in ("EXTENDED_ARG", "PUSH_NULL"):
            yield _Instruction(step.opname, step.argval)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
