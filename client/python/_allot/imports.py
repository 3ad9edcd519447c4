"""Runs code just before and after a module is imported, and leaves no frame of its own in a traceback."""

import sys
from _frozen_importlib import ModuleSpec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# These map a module's name to the hook's functions, as "module.function". The key "" stands for any module.
before: "dict[str, list[str]]" = {}
after: "dict[str, list[str]]" = {}
_searching: "set[str]" = set()
_functions: "dict[str, Any]" = {}


def call(target: str, *arguments: object) -> "Any":
    """Calls one of the hook's functions, whose module is loaded only now. A failure returns None."""
    try:
        if target not in _functions:
            module, _, name = f"_allot.{target}".rpartition(".")
            __import__(module)
            _functions[target] = getattr(sys.modules[module], name)
        return _functions[target](*arguments)
    except Exception:
        if b"ALLOT_DEBUG" in sys.modules["posix"].environ:
            sys.__excepthook__(*sys.exc_info())


class _Spec(ModuleSpec):
    def __setattr__(self, name: str, value: object) -> None:
        # The import system sets this flag around running a module. A mere search for one does not.
        super().__setattr__(name, value)
        if name == "_initializing":
            if not value:
                self.__class__ = ModuleSpec  # type: ignore[assignment]
            for target in (before if value else after).get(self.name, ()):
                call(target, self)

    def __reduce_ex__(self, _: object) -> "tuple[Any, ...]":
        return ModuleSpec, (self.name, self.loader), self.__dict__


class _Finder:
    @staticmethod
    def find_spec(name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        for function in before.get("", ()):
            call(function)
        # Another tool's finder may ask every finder in turn, as this one does.
        if (name not in before and name not in after) or name in _searching:
            return None
        _searching.add(name)
        try:
            for finder in sys.meta_path:
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                    if type(spec) is ModuleSpec:
                        spec.__class__ = _Spec
                    return spec
        except Exception:
            pass  # The import system asks the same finder next, and raises this itself.
        finally:
            _searching.discard(name)
        return None


def when_imported(name: str, target: str) -> None:
    """Calls target(spec) after each attempt to import the module, and now if it has been imported."""
    after.setdefault(name, []).append(target)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec and type(spec) is not _Spec:
        call(target, spec)
