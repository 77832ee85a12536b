"""Whether code is the user's own, to be read, or an installed library's, known by its version."""

import site
import sys
import sysconfig
from functools import cache
from hashlib import sha256
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

#: Their version number is enough. Any other package may have been reinstalled under the same one.
_RELEASED = ("numpy", "pandas", "scipy", "sklearn", "xgboost", "lightgbm", "catboost", "pyarrow")
_PATHS = sysconfig.get_paths()
_PACKAGES = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    _PATHS["purelib"],
    _PATHS["platlib"],
)
#: The attribute that holds the code, for each kind of wrapper around a method.
_WRAPPERS = {
    "property": "fget",
    "staticmethod": "__func__",
    "classmethod": "__func__",
    "partial": "func",
    "partialmethod": "func",
    "cached_property": "func",
    "_lru_cache_wrapper": "__wrapped__",
    "Accessor": "_accessor",  # pandas 3
    "CachedAccessor": "_accessor",  # pandas 2
}


def library_of(module_name: str | None) -> str | None:
    """The library that a module belongs to; None for a script, a notebook or the user's module."""
    top = (module_name or "builtins").partition(".")[0]
    if top.startswith("_cython_"):  # The type of a compiled function, which has no file.
        return "builtins"
    if top == "kstack" or top in sys.builtin_module_names:
        return top
    module = sys.modules.get(module_name or "") or sys.modules.get(top)
    location = getattr(module, "__file__", None) or next(
        iter(getattr(module, "__path__", ())), None
    )
    if top == "__main__" or location is None:
        return None
    return top if top in _RELEASED or is_installed(location) else None


def is_users_code(value: Any) -> bool:
    """Whether an attribute of a library's class or module is code that the user has put there."""
    if isinstance(value, FunctionType):
        module = value.__globals__.get("__name__")
    elif isinstance(value, type):
        module = value.__module__
    else:
        holder = _WRAPPERS.get(type(value).__name__)
        return holder is not None and is_users_code(getattr(value, holder, None))
    # Generated code, such as a named tuple's, belongs to no module.
    return module in sys.modules and library_of(module) is None


@cache
def is_installed(location: str) -> bool:
    """Whether a file is part of Python or of an installed library."""
    path = Path(location).resolve()
    roots = (*_PACKAGES, _PATHS["stdlib"], _PATHS["platstdlib"])
    return "site-packages" in path.parts or any(
        path.is_relative_to(Path(r).resolve()) for r in roots
    )


def version_of(library: str) -> str | None:
    """What tells one install of a library from another. None for Python's and kstack's own."""
    if library == "kstack" or library in sys.stdlib_module_names:
        return None
    module = sys.modules[library]
    version = str(getattr(module, "__version__", ""))
    return version if library in _RELEASED else f"{version}+{_contents(module)}"


@cache
def _contents(module: ModuleType) -> str:
    if hasattr(module, "__path__"):
        files = sorted(file for root in module.__path__ for file in Path(root).rglob("*.py"))
    else:
        files = [Path(module.__file__)] if module.__file__ else []
    digest = sha256()
    for file in files:
        digest.update(file.read_bytes())
    return digest.hexdigest()[:12]
