"""Reading the numbers out of a pickle without running it.

`pickle.Unpickler` with an allow-list is not enough: the allowed constructors of NumPy and torch
allocate whatever size a file declares, a tensor's bytes are a second pickle, and hashing a deep
tuple crashes the interpreter. So `_Parser` only records what a file asks for, as a tree of `Node`s,
and `_Decoder` takes the numbers from the trees that it knows. No name in a file is imported or called.
"""

import codecs
import io
import math
import pickle
import pickletools
import re
from typing import Any

import numpy as np

MAX_INDICES = 100_000_000
MAX_NESTING = 32
MAX_LISTS = 10_000


class Refused(Exception):
    """Why a pickle is no list of indices, worded to follow the file's name."""


def read_numbers(data: bytes) -> np.ndarray:
    """The numbers in a pickled sequence, as a 1-D array. Python's numbers may come with dtype object."""
    for signature, (what, loader) in _OTHER_FORMATS.items():
        if data.startswith(signature):
            raise Refused(f"is {what}, not a plain pickle. Open it with {loader}. {_REMEDY}")
    try:
        parser = _Parser(data)
        tree = parser.parse()
        if parser.stream.read().strip():
            raise Refused(f"goes on after its first pickle. {_REMEDY}")
        return _Decoder().numbers(tree)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
        # Both classes take the file's structure on trust, and a wrong one fails in one of these ways.
        raise Refused(f"is cut short, damaged or not a pickle. {_REMEDY}") from None


_REMEDY = "Save one flat list of row numbers with pickle.dump([int(i) for i in indices], file)."
_MASK = "holds booleans, which look like a mask. Save numpy.flatnonzero(mask).tolist() instead."
_NESTED = f"holds sequences inside a sequence. Join them, or give each client its own file. {_REMEDY}"
_TOO_DEEP = f"is nested more than {MAX_NESTING} levels deep. {_REMEDY}"
_OTHER_FORMATS = {
    b"PK\x03\x04": ("a zip archive", "torch.load or numpy.load"),
    b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.": ("a torch.save file", "torch.load"),
    b"\x93NUMPY": ("a .npy file", "numpy.load"),
    b"\x1f\x8b": ("compressed", "gzip.open"),
    b"version https://git-lfs": ("a Git LFS pointer", "pickle.load after `git lfs pull`"),
}

_STORAGES = {
    **{"Long": "i8", "Int": "i4", "Short": "i2", "Char": "i1", "Byte": "u1", "Bool": "b1"},
    **{"Double": "f8", "Float": "f4", "Half": "f2"},
}
_TORCH_DTYPES = {
    **{f"torch.{name}Storage": code for name, code in _STORAGES.items()},
    **{f"torch.cuda.{name}Storage": code for name, code in _STORAGES.items()},
    **{"torch.storage.UntypedStorage": "u1"},
    **{"torch.uint16": "u2", "torch.uint32": "u4", "torch.uint64": "u8"},
}
# The allow-list: each name that a file may use, and the kind of node that it stands for.
_ALLOWED = {
    **{
        f"{module}.{name}": name.removeprefix("x").removeprefix("frozen")
        for module in ("builtins", "__builtin__")
        for name in ("range", "xrange", "set", "frozenset", "bytes")
    },
    **{
        f"numpy.{core}.{name}": kind
        for core in ("core", "_core")
        for name, kind in (
            ("multiarray.scalar", "scalar"),
            ("multiarray._reconstruct", "ndarray"),
            ("numeric._frombuffer", "buffer"),
        )
    },
    **dict.fromkeys(("numpy.ndarray", "numpy.memmap"), "class"),
    **dict.fromkeys(("collections.OrderedDict", "collections.defaultdict"), "dict"),
    **dict.fromkeys(("builtins.list", "__builtin__.list"), "class"),
    **dict.fromkeys(("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"), "tensor"),
    **_TORCH_DTYPES,
    "torch.storage._load_from_bytes": "storage",
    "numpy.dtype": "dtype",
    "_codecs.encode": "encode",
    "collections.deque": "deque",
    "array.array": "array",
    "array._array_reconstructor": "packed array",
}
# The `array` module numbers its machine formats in this order.
_MACHINE_FORMATS = ["u1", "i1"] + [
    order + code for code in ("u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8") for order in "<>"
]


class Node:
    """A container, or a call that was not made. `items` are the members or the arguments."""

    __slots__ = ("depth", "items", "kind", "state")

    def __init__(self, kind: str, items: list[Any]) -> None:
        self.kind = kind
        self.items = items
        self.state: Any = None
        self.depth = 1
        self.enclose(items)

    def enclose(self, children: list[Any]) -> None:
        for child in children:
            if type(child) is Node and child.depth >= self.depth:
                self.depth = child.depth + 1
        if self.depth > MAX_NESTING:
            raise Refused(_TOO_DEEP)


class Name(str):
    """What an allowed global stands for."""


def _read_line(stream: io.BytesIO) -> bytes:
    # Python 2 on Windows wrote CRLF to files that were opened as text.
    return stream.readline().rstrip(b"\r\n")


def _read_text_int(stream: io.BytesIO) -> int:
    line = _read_line(stream)
    return line == b"01" if line in (b"00", b"01") else int(line.removesuffix(b"L"))


def _read_text_string(stream: io.BytesIO) -> str:
    return codecs.decode(_read_line(stream)[1:-1], "unicode_escape")


_READERS: dict[str, Any] = {
    "INT": _read_text_int,
    "LONG": _read_text_int,
    "STRING": _read_text_string,
    "GLOBAL": lambda stream: (_read_line(stream) + b"." + _read_line(stream)).decode(),
    "BYTEARRAY8": pickletools.read_bytes8,
    "NONE": lambda _: None,
    "NEWTRUE": lambda _: True,
    "NEWFALSE": lambda _: False,
}
_LITERAL = re.compile(
    r"(SHORT_)?(BIN)?(INT|LONG|FLOAT|STRING|UNICODE|BYTES|BYTEARRAY)\d?|NONE|NEW(TRUE|FALSE)"
)
_OPCODES = {
    opcode.code.encode("latin-1"): (
        "LITERAL" if _LITERAL.fullmatch(opcode.name) else opcode.name,
        _READERS.get(opcode.name, opcode.arg and opcode.arg.reader),
    )
    for opcode in pickletools.opcodes
}
_INTEGER_RUN = re.compile(rb"(?:K.|M..|J....){8,65536}+", re.DOTALL)


class _Parser:
    """The pickle stack machine, with `Node`s in place of objects. Its work is linear in the file's size."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.stream = io.BytesIO(data)
        self.lists = 0

    def parse(self) -> Any:
        """Read the next pickle in the stream."""
        stream = self.stream
        stack: list[Any] = []
        outer: list[list[Any]] = []
        memo: dict[int, Any] = {}
        while True:
            opcode, reader = _OPCODES[stream.read(1)]
            argument = reader(stream) if reader else None
            match opcode:
                case "MEMOIZE":
                    memo[len(memo)] = stack[-1]
                case "BINGET" | "LONG_BINGET" | "GET":
                    stack.append(memo[argument])  # type: ignore[index]
                case "LITERAL":
                    stack.append(argument)
                    if type(argument) is int:
                        stack += self._integer_run()
                case "BINPUT" | "LONG_BINPUT" | "PUT":
                    # Wider keys could be chosen to collide.
                    memo[_count(argument, 2**32)] = stack[-1]
                case "TUPLE1" | "TUPLE2" | "TUPLE3":
                    size = int(opcode[-1])
                    stack[-size:] = [Node("tuple", stack[-size:])]
                case "REDUCE":
                    arguments = stack.pop()
                    stack[-1] = _call(stack[-1], arguments)
                case "MARK":
                    outer.append(stack)
                    stack = []
                    if len(outer) > MAX_NESTING:
                        raise Refused(_TOO_DEEP)
                case "LIST" | "TUPLE" | "DICT" | "FROZENSET":
                    items, stack = stack, outer.pop()
                    stack.append(self._container(opcode.removeprefix("FROZEN"), items))
                case "EMPTY_LIST" | "EMPTY_TUPLE" | "EMPTY_DICT" | "EMPTY_SET":
                    stack.append(self._container(opcode.removeprefix("EMPTY_"), []))
                case "APPENDS" | "ADDITEMS" | "SETITEMS":
                    items, stack = stack, outer.pop()
                    _extend(stack[-1], items)
                case "APPEND" | "SETITEM":
                    items = [stack.pop() for _ in range(1 if opcode == "APPEND" else 2)]
                    _extend(stack[-1], items)
                case "BUILD":
                    state = stack.pop()
                    stack[-1].enclose([state])
                    stack[-1].state = state
                case "GLOBAL":
                    stack.append(_allow(str(argument)))
                case "STACK_GLOBAL":
                    stack[-2:] = [_allow(stack[-2] + "." + stack[-1])]
                case "BINPERSID":
                    stack[-1] = Node("reference", [stack[-1]])
                case "PROTO" | "FRAME":
                    pass
                case "STOP":
                    (result,) = stack
                    return result
                case "NEXT_BUFFER":
                    raise Refused(f"was pickled with buffer_callback, so its data is elsewhere. {_REMEDY}")
                case _:
                    raise Refused(f"is not a pickle of indices (it has the opcode {opcode}). {_REMEDY}")

    def _integer_run(self) -> list[int]:
        """The fast path: bytes that are nothing but integer opcodes are safe to give to `pickle`."""
        run = _INTEGER_RUN.match(self.data, self.stream.tell())
        if not run:
            return []
        self.stream.seek(run.end())
        return pickle.loads(pickle.MARK + run[0] + pickle.LIST + pickle.STOP)

    def _container(self, kind: str, items: list[Any]) -> Node:
        # Lists are filled from the inside out, so their depth would only show at the end of the file.
        self.lists += kind != "TUPLE"
        if self.lists > MAX_LISTS:
            raise Refused(f"holds more than {MAX_LISTS:,} lists, nested or side by side. {_REMEDY}")
        return Node(kind.lower(), items)


def _allow(name: str) -> Name:
    if name in _ALLOWED:
        return Name(_ALLOWED[name])
    hint = _REMEDY
    if name.startswith("pandas."):
        hint = "Save the column's .tolist() instead."
    elif name.endswith(".Subset"):
        hint = "Save list(subset.indices) instead."
    raise Refused(f"refers to {name[:100]!r}, which is not allowed in an index file. Nothing was run. {hint}")


def _call(function: Any, arguments: Node) -> Node:
    if type(function) is not Name:
        raise TypeError
    # One long tuple of arguments could otherwise be walked again for every call that reuses it.
    _count(len(arguments.items), 8)
    if function == "set":
        return Node("set of", arguments.items)
    if function == "deque":  # Python 2 passes the members; Python 3 appends them afterwards.
        members = arguments.items[:1]
        return Node("list", members if members and members[0].items else [])
    return Node(function, arguments.items)


def _extend(node: Node, items: list[Any]) -> None:
    node.enclose(items)
    node.items += items


def _count(value: Any, limit: int = 2**63) -> int:
    if type(value) is not int or not 0 <= value <= limit:
        raise ValueError
    return value


def _listed(node: Node) -> list[Any]:
    if node.kind not in ("list", "tuple"):
        raise TypeError
    return node.items


def _check_size(size: int) -> None:
    if size > MAX_INDICES:
        raise Refused(f"declares more than {MAX_INDICES:,} indices, the limit for one file.")


def _length(shape: Node) -> int:
    """The size of a vector. A single row or column, as `argwhere` gives, counts as one."""
    _count(len(shape.items), MAX_NESTING)
    sizes = tuple(_count(size) for size in shape.items)
    _check_size(math.prod(sizes))
    if sum(size > 1 for size in sizes) > 1:
        raise Refused(f"holds an array of shape {sizes}. Save a 1-D array of row numbers.")
    return math.prod(sizes)


class _Decoder:
    """Takes the numbers from a tree. Bytes that many nodes share are decoded once."""

    def __init__(self) -> None:
        self._encoded: dict[int, bytes] = {}
        self._storages: dict[int, np.ndarray] = {}

    def numbers(self, node: Any, depth: int = 0) -> np.ndarray:
        if type(node) is not Node:
            raise Refused(f"holds {_describe(node)}, not a sequence of indices. {_REMEDY}")
        if depth > MAX_NESTING:  # A list that holds itself.
            raise Refused(_TOO_DEEP)
        match node.kind, node.items:
            case "list" | "tuple", [Node() as only]:  # Such as the tuple from `numpy.where`.
                return self.numbers(only, depth + 1)
            case "list" | "tuple", items:
                values = self._members(items, depth)
            case "set", items:
                values = np.sort(self._members(items, depth))
            case "set of", [members]:
                values = np.sort(self._members(_listed(members), depth))
            case "range", [int(start), int(stop), int(step)]:
                if max(abs(start), abs(stop), abs(step)) >= 2**62:
                    raise Refused(f"holds a range far beyond the limit of {MAX_INDICES:,} indices.")
                _check_size(length := len(range(start, stop, step)))
                values = start + step * np.arange(length, dtype=np.int64)
            case "scalar", [dtype, data]:
                values = np.frombuffer(self._bytes(data), self._dtype(dtype)).reshape(1)
            case "ndarray", _:
                _, shape, dtype, _, data = node.state.items
                values = self._array(data, dtype, shape, depth)
            case "buffer", [data, dtype, shape, *_]:
                values = self._array(data, dtype, shape, depth)
            case "tensor", [storage, offset, shape, strides, _, _, *extra]:
                values = self._tensor(storage, _count(offset), shape, strides, extra)
            case "array", [_, members]:
                values = self._members(_listed(members), depth)
            case "packed array", [_, _, machine_format, data]:
                values = np.frombuffer(self._bytes(data), _MACHINE_FORMATS[machine_format])
            case "dict", _:
                raise Refused(
                    "holds a dict. If it maps clients to indices, save each value in a file of its own, "
                    "as train_indices/client_{id}_indices.pkl."
                )
            case _:
                raise Refused(f"holds {_describe(node)}, not a sequence of indices. {_REMEDY}")
        if values.dtype == bool:
            raise Refused(_MASK)
        _check_size(len(values))
        return values

    def _members(self, items: list[Any], depth: int) -> np.ndarray:
        if set(map(type, items)) - {int}:
            items = [self._number(item, depth) for item in items]
        if set(map(type, items)) <= {int} and max(map(abs, items), default=0) < 2**63:
            return np.array(items, np.int64)
        return np.array(items, object)

    def _number(self, item: Any, depth: int) -> Any:
        if type(item) in (int, float):
            return item
        if type(item) is bool:
            raise Refused(_MASK)
        if type(item) is not Node:
            raise Refused(f"holds {_describe(item)}, which is not a row number. {_REMEDY}")
        if item.kind in ("list", "tuple", "set", "set of", "range"):
            raise Refused(_NESTED)
        values = self.numbers(item, depth + 1)
        if len(values) != 1:
            raise Refused(_NESTED)
        # A float stays a NumPy scalar, whose precision tells whether it can have been rounded.
        return values[0] if values.dtype.kind == "f" else values.item()

    def _array(self, data: Any, dtype: Node, shape: Node, depth: int) -> np.ndarray:
        length = _length(shape)
        if dtype.items[0] in ("O4", "O8"):
            return self._members(_listed(data), depth).reshape(length)
        return np.frombuffer(self._bytes(data), self._dtype(dtype)).reshape(length)

    def _dtype(self, node: Node) -> str:
        code, order = node.items[0], node.state.items[1]
        if not re.fullmatch(r"[iu][1248]|f[248]|b1", code):
            raise Refused(f"holds NumPy values of type {code[:20]!r}, which are not row numbers. {_REMEDY}")
        return (">" if order == ">" else "<") + code

    def _bytes(self, data: Any) -> bytes:
        """Python 2 stores bytes as strings, and protocols 0 to 2 as a call that encodes a string."""
        if type(data) is Node:
            data = b"" if (data.kind, data.items) == ("bytes", []) else data.items[0]
        if type(data) is bytes:
            return data
        if id(data) not in self._encoded:
            self._encoded[id(data)] = data.encode("latin-1")
        return self._encoded[id(data)]

    def _tensor(self, storage: Node, offset: int, shape: Node, strides: Node, extra: list[Any]) -> np.ndarray:
        length = _length(shape)
        values = self._storage(self._bytes(storage.items[0]))
        if extra and type(extra[0]) is Name:  # Newer dtypes are stored as bytes and named apart.
            values = values.view("<" + _torch_dtype(extra[0]))
        steps = [_count(step) for size, step in zip(shape.items, strides.items, strict=True) if size > 1]
        if steps == [0]:
            return np.broadcast_to(values[offset], length)
        return values[offset :: steps[0] if steps else 1][:length].reshape(length)

    def _storage(self, data: bytes) -> np.ndarray:
        """A storage is five pickles, of which the fourth has the dtype, then a count and the values."""
        if id(data) not in self._storages:
            parser = _Parser(data)
            reference = [parser.parse() for _ in range(5)][3]
            dtype = "<" + _torch_dtype(reference.items[0].items[1])
            count = int.from_bytes(parser.stream.read(8), "little")
            self._storages[id(data)] = np.frombuffer(parser.stream.read(), dtype).reshape(count)
        return self._storages[id(data)]


def _torch_dtype(name: Any) -> str:
    if name not in _TORCH_DTYPES.values():
        raise ValueError
    return name


def _describe(value: Any) -> str:
    if type(value) in (Node, Name):
        return "an object of another kind"
    if isinstance(value, str | bytes):
        return f"the text {value[:40]!r}"
    return "a single number" if isinstance(value, int | float) else repr(value)
