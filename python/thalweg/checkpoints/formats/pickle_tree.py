"""A pickle as plain data, to be read, edited and written again. Nothing that it names is imported or called.

PyTorch's own safe reader stops at the first object that it does not know, and training scripts save many
beside the weights.
"""

import dataclasses
import io
import pickle
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from thalweg._compat import Pickler, Unpickler


@dataclasses.dataclass(eq=False)
class Name:
    """A class or a function."""

    module: str
    name: str

    def __call__(self, *arguments: Any) -> "Call":
        return Call(self, arguments)

    def __setstate__(self, _: object) -> None:
        raise pickle.UnpicklingError("it sets a class's attributes")


@dataclasses.dataclass(eq=False)
class Call:
    """An object: how it is made, and what is then put into it."""

    function: Any
    arguments: Any
    opcode: bytes = pickle.REDUCE
    keywords: Any = None
    state: Any = None
    items: list[Any] = dataclasses.field(default_factory=list)
    entries: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def __call__(self, *arguments: Any) -> "Call":
        return Call(self, arguments)

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __post_init__(self) -> None:
        if name_of(self) == ("collections", "OrderedDict") and self.arguments:  # As Python 2 pickled it.
            self.entries, self.arguments = dict(*self.arguments), ()

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, item: Any) -> None:
        self.items.append(item)

    def extend(self, items: Iterable[Any]) -> None:
        self.items += items


@dataclasses.dataclass(eq=False)
class Stored:
    """A reference to something outside the pickle."""

    reference: Any


def name_of(value: object) -> tuple[str, str]:
    """The module and the name of a class or a function, or of the one that makes an object."""
    named = value.function if isinstance(value, Call) else value
    return (named.module, named.name) if isinstance(named, Name) else ("", "")


def entries_of(value: object) -> dict[Any, Any]:
    """The items of a dict or of one of its subclasses. Anything else has none."""
    return value if isinstance(value, dict) else value.entries if isinstance(value, Call) else {}


class _Unpickler(Unpickler):
    stack: list[Any]
    proto: int

    def find_class(self, module: str, name: str) -> Name:
        return Name(module, name)

    def persistent_load(self, reference: Any) -> Stored:
        return Stored(reference)

    def _new(self) -> None:
        kind, arguments = self.stack[-2:]
        self.stack[-2:] = [Call(kind, arguments, pickle.NEWOBJ)]

    def _new_with_keywords(self) -> None:
        kind, arguments, keywords = self.stack[-3:]
        self.stack[-3:] = [Call(kind, arguments, pickle.NEWOBJ_EX, keywords)]

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = Unpickler.dispatch | {
        pickle.NEWOBJ[0]: _new,
        pickle.NEWOBJ_EX[0]: _new_with_keywords,
    }


class _Pickler(Pickler):
    save: Callable[[Any], None]
    write: Callable[[bytes], None]
    memoize: Callable[[Any], None]

    def __init__(self, file: io.BytesIO, protocol: int) -> None:
        super().__init__(file, protocol)
        self.references: list[Any] = []

    def persistent_id(self, value: object) -> Any:
        if not isinstance(value, Stored):
            return None
        self.references.append(value.reference)
        return value.reference

    def _name(self, name: Name) -> None:
        self.write(pickle.GLOBAL + f"{name.module}\n{name.name}\n".encode())
        self.memoize(name)

    def _call(self, call: Call) -> None:
        for part in (call.function, call.arguments, *([] if call.keywords is None else [call.keywords])):
            self.save(part)
        self.write(call.opcode)
        self.memoize(call)
        pairs = [part for pair in call.entries.items() for part in pair]
        for parts, opcode in ((call.items, pickle.APPENDS), (pairs, pickle.SETITEMS)):
            if parts:
                self.write(pickle.MARK)
                for part in parts:
                    self.save(part)
                self.write(opcode)
        if call.state is not None:
            self.save(call.state)
            self.write(pickle.BUILD)

    dispatch: ClassVar[dict[type, Callable[[Any, Any], None]]] = Pickler.dispatch | {
        Name: _name,
        Call: _call,
    }


def load_tree(data: bytes) -> tuple[Any, int]:
    """The tree, and the pickle's protocol."""
    unpickler = _Unpickler(io.BytesIO(data), encoding="utf-8", errors="replace")
    return unpickler.load(), unpickler.proto


def dump_tree(tree: Any, protocol: int) -> tuple[bytes, list[Any]]:
    """The pickle, and the references of all that is `Stored` in it."""
    file = io.BytesIO()
    pickler = _Pickler(file, max(protocol, 2))
    pickler.dump(tree)
    return file.getvalue(), pickler.references
