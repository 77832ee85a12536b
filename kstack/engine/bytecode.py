"""What a function does and which outside names it uses, read from its bytecode.

Bytecode is what really runs, even in a notebook or after a file was edited, and it leaves out
comments, layout and line numbers.
"""

import dis
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from types import CodeType, FunctionType
from typing import Any


@dataclass
class Reach:
    """What a function can reach outside itself."""

    #: The globals that it reads and the modules that it imports, by name.
    values: dict[str, Any] = field(default_factory=dict)
    #: Every attribute name that it uses, and so may take from a module.
    attributes: set[str] = field(default_factory=set)
    #: The globals that it uses other than by taking an attribute.
    whole: set[str] = field(default_factory=set)


def steps(code: CodeType) -> list[Any]:
    """The signature and instructions. Constants count only where used, which skips docstrings."""
    instructions = [
        (step.opname, code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.arg)
        for step in dis.get_instructions(code)
        if step.opname != "NOP"
    ]
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    return [signature, code.co_varnames, code.co_names, code.co_exceptiontable, instructions]


def reach(function: FunctionType) -> Reach:
    """Find what a function uses, also from the functions and comprehensions inside it.

    Raises TypeError where that cannot be known without running it.
    """
    found, scope = Reach(), function.__globals__
    for code in _nested(function.__code__):
        found.attributes.update(code.co_names)
        # DataFrame.eval and query read a global that a string names as @name.
        for text in (constant for constant in code.co_consts if isinstance(constant, str)):
            found.values |= {
                name: scope[name] for name in re.findall(r"@(\w+)", text) if name in scope
            }
        listing = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for position, step in enumerate(listing):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in scope:
                found.values[step.argval] = scope[step.argval]
                if listing[position + 1].opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                    found.whole.add(step.argval)
            elif step.opname == "LOAD_GLOBAL" and step.argval in ("eval", "exec", "globals"):
                raise TypeError(f"{function.__qualname__} calls {step.argval}()")
            elif step.opname == "IMPORT_NAME":
                level, names = listing[position - 2].argval, listing[position - 1].argval
                module = "." * level + step.argval
                # `from package import name` may mean a submodule that is not loaded yet.
                inner = [f"{module.removesuffix('.')}.{name}" for name in names or ()]
                for name in (module, *inner):
                    with suppress(ImportError):
                        found.values[f"import {name}"] = import_module(
                            name, scope.get("__package__")
                        )
    return found


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
