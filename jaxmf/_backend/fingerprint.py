"""A hash of a user's code and data, which tells whether stored results still follow from them."""

import hashlib
import inspect
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib"))
_ATOMS = (str, bytes, int, float, complex, types.NoneType, types.EllipsisType)


def compute_fingerprint(value: object, package: str = "") -> str:
    """Hash `value`, with the bytecode, closures and globals of the user's code that it uses.

    Comments, docstrings and unused definitions do not count. Installed libraries count only by
    their names, except for `package`, which by default is the one that defines `value`.
    """
    walker = _Walker(package or _get_package(getattr(value, "func", value)))
    digest = hashlib.sha256()
    for token in walker.generate_tokens(value):
        digest.update(token.encode(errors="backslashreplace") + b"\0")
    return digest.hexdigest()


def _get_package(definition: object) -> str:
    is_module = isinstance(definition, types.ModuleType)
    return str(getattr(definition, "__name__" if is_module else "__module__", "")).split(".")[0]


def _list_names(code: types.CodeType) -> list[str]:
    """List the global names and attributes that `code` or its nested functions use."""
    nested = (_list_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return sorted(set(code.co_names).union(*nested))


class _Walker:
    """A depth-first traversal that is the same in every process."""

    def __init__(self, root_package: str):
        self.root_package = root_package
        self.ancestors: set[int] = set()

    def is_user_code(self, definition: object) -> bool:
        package = _get_package(definition)
        if package == "jaxmf" or package in sys.stdlib_module_names:
            return False
        path = getattr(sys.modules.get(package), "__file__", None) or ""
        return package == self.root_package or not path.startswith(_LIBRARY_DIRECTORIES)

    def generate_tokens(self, value: Any) -> Iterator[str]:
        if isinstance(value, _ATOMS):
            yield repr(value)
        elif id(value) in self.ancestors:
            yield "cycle"
        else:
            self.ancestors.add(id(value))
            children = self.list_children(value)
            yield f"{type(value).__qualname__} {len(children)}"
            for child in children:
                yield from self.generate_tokens(child)
            self.ancestors.remove(id(value))

    def list_children(self, value: Any) -> list[Any]:
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return [jax.random.key_data(value)]
        if isinstance(value, jax.Array | np.ndarray):
            array = np.asarray(value)
            if array.dtype.hasobject:
                return [array.tolist()]
            return [str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).hexdigest()]
        if isinstance(value, Mapping):
            return list(value.items())
        if isinstance(value, set | frozenset):
            return sorted(list(self.generate_tokens(item)) for item in value)
        if isinstance(value, list | tuple):
            return list(value)
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, types.ModuleType):
            return [value.__name__]
        if isinstance(value, types.FunctionType | type):
            return self.list_definition(value)
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if inspect.getattr_static(value, "__wrapped__", None) is not None:
            return [value.__wrapped__]  # of `jax.jit` or another decorator
        try:
            state = value.__reduce_ex__(4)
        except TypeError:  # a lock, a file or the like
            return []
        return [state] if isinstance(state, str) else list(state[:3])

    def list_definition(self, definition: Any) -> list[Any]:
        name = [definition.__module__, definition.__qualname__]
        if isinstance(definition, type):
            if not self.is_user_code(definition):
                return name
            # Special methods count, but not `__doc__`, line numbers or other generated members.
            members = {
                key: member
                for key, member in vars(definition).items()
                if callable(member) or not key.startswith(("__", "_abc_"))
            }
            return [definition.__bases__, members]
        closure = [cell.cell_contents for cell in definition.__closure__ or ()]
        if not self.is_user_code(definition):
            # A library's nested function may hold the user's function or data.
            return [*name, getattr(definition, "__wrapped__", closure if "<" in name[1] else None)]
        code, names = definition.__code__, _list_names(definition.__code__)
        if definition.__doc__ and code.co_consts[:1] == (definition.__doc__,):
            code = code.replace(co_consts=(None, *code.co_consts[1:]))
        used = {n: definition.__globals__[n] for n in names if n in definition.__globals__}
        modules = [m for m in (*used.values(), *closure) if isinstance(m, types.ModuleType)]
        attributes = [
            {n: vars(module)[n] for n in names if n in vars(module)}
            for module in modules
            if self.is_user_code(module)
        ]
        return [code, definition.__defaults__, definition.__kwdefaults__, closure, used, attributes]
