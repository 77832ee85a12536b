"""Whether code is the user's own, to be read, or an installed library's, known by its version."""

import site
import sys
import sysconfig
from functools import cache
from hashlib import sha256
from pathlib import Path
from types import ModuleType

#: Their version number is enough. Any other package may have been reinstalled under the same one.
_RELEASED = ("numpy", "pandas", "scipy", "sklearn", "xgboost", "lightgbm", "catboost", "pyarrow")
_PATHS = sysconfig.get_paths()
_PACKAGES = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    _PATHS["purelib"],
    _PATHS["platlib"],
)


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
    return top if top in _RELEASED or _is_installed(location) else None


@cache
def _is_installed(location: str) -> bool:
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
