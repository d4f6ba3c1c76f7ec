import array
import collections
import contextlib
import io
import os
import pickle
import time
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_sac.data import indices
from lightning_sac.errors import UsageError
from tests.toys import PUBLIC_DATA

PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)
ROWS = [200, 1, 10, 10, 0]
FEDLAB = PUBLIC_DATA / "fedlab_partitions/mnist_iid.pkl"
quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("pickles") / "rows.pkl"

    def read(data):
        path.write_bytes(data)
        rows = indices.read_indices(path)
        assert (rows.dtype, rows.ndim, rows.flags.writeable) == (np.int64, 1, True)
        return rows.tolist()

    return read


class Call:
    """Pickles as a call of `function`."""

    def __init__(self, function, *arguments, state=None):
        self.reduced = function, arguments, state

    def __reduce__(self):
        return self.reduced


def saved(save):
    save(stream := io.BytesIO())
    return stream.getvalue()


KINDS = {
    "list": ROWS,
    "tuple": tuple(ROWS),
    "deque": collections.deque(ROWS),
    "bounded deque": collections.deque(ROWS, maxlen=9),
    "array module": array.array("q", ROWS),
    "whole floats": [float(row) for row in ROWS],
    "scalars": list(np.array(ROWS)),
    "mixed": [np.uint8(200), 1, np.float32(10), torch.tensor(10), np.array(0)],
    **{f"numpy {code}": np.array(ROWS, code) for code in ("i8", ">i4", "u1", "u8", "f2", "f8", "O")},
    "strided": np.repeat(ROWS[::-1], 2)[::-2],
    "column": np.array(ROWS)[:, None],
    "numpy.where": (np.array(ROWS),),
    **{str(t): torch.tensor(ROWS).to(t) for t in (torch.int64, torch.uint8, torch.uint32, torch.float32)},
    "tensor view": torch.tensor([[7, row] for row in [7, *ROWS, 7]])[1:-1, 1:],
    "list of tensors": list(torch.tensor(ROWS)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_in_every_protocol(read, kind):
    for protocol in PROTOCOLS:
        assert read(pickle.dumps(KINDS[kind], protocol)) == ROWS


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (range(9, 0, -4), [9, 5, 1]),
        ({64, 8, 1}, [1, 8, 64]),
        (frozenset(np.array([64, 8, 1])), [1, 8, 64]),
        (torch.tensor(4).expand(3), [4, 4, 4]),
        *[([kind], [3]) for kind in (3, np.int64(3), torch.tensor(3))],
        *[(empty, []) for empty in ([], (), set(), range(0), np.array([]), torch.tensor([]))],
    ],
)
def test_ranges_sets_and_short_sequences(read, value, expected):
    for protocol in PROTOCOLS:
        assert read(pickle.dumps(value, protocol)) == expected


def test_numpy_1_and_2_names(read):
    for value in (np.array(ROWS), list(np.array(ROWS))):
        old = pickle.dumps(value, 3).replace(b"numpy._core", b"numpy.core")
        assert b"numpy.core" in old
        assert read(old) == read(old.replace(b"numpy.core", b"numpy._core")) == ROWS


@pytest.mark.parametrize(
    ("data", "expected"),
    [  # Written by cPickle of Python 2.7.18, with NumPy 1.16.6.
        (b"(lp1\nI3\naL1L\naI300\na.", [3, 1, 300]),
        (b"\x80\x02]q\x01(K\x03\x8a\x01\x01M,\x01e.", [3, 1, 300]),
        (b"c__builtin__\nxrange\np1\n(I1\nI7\nI2\ntRp2\n.", [1, 3, 5]),
        (b"c__builtin__\nset\np1\n((lp2\nI1\naI3\natRp3\n.", [1, 3]),
        (b"\x80\x02ccollections\ndeque\nq\x01]q\x02(K\xc8K\x01K\ne\x85Rq\x03.", [200, 1, 10]),
        (
            b"cnumpy.core.multiarray\n_reconstruct\np1\n(cnumpy\nndarray\np2\n(I0\ntS'b'\ntRp3\n(I1\n(I3\n"
            b"tcnumpy\ndtype\np4\n(S'i2'\nI0\nI1\ntRp5\n(I3\nS'<'\nNNNI-1\nI-1\nI0\ntbI00\n"
            b"S'\\xc8\\x00\\x01\\x00\\n\\x00'\ntb.",
            [200, 1, 10],
        ),
        (
            b"\x80\x02cnumpy.core.multiarray\n_reconstruct\nq\x01cnumpy\nndarray\nq\x02K\x00\x85U\x01b\x87R"
            b"q\x03(K\x01K\x03\x85cnumpy\ndtype\nq\x04U\x02i2K\x00K\x01\x87Rq\x05(K\x03U\x01<NNN"
            b"J\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89U\x06\xc8\x00\x01\x00\n\x00tb.",
            [200, 1, 10],
        ),
    ],
)
def test_python_2_files(read, data, expected):
    assert read(data) == expected
    if not data.startswith(b"\x80"):
        assert read(data.replace(b"\n", b"\r\n")) == expected


def test_a_tensor_saved_on_an_accelerator_needs_none(read):
    data = pickle.dumps(torch.tensor(ROWS), 3)
    assert b"cpu" in data
    assert read(data.replace(b"cpu", b"mps")) == ROWS


@quick
@given(st.lists(st.integers(0, 70_000) | st.integers(0, 2**63 - 1), max_size=60), st.sampled_from(PROTOCOLS))
def test_any_list_comes_back(read, rows, protocol):
    assert read(pickle.dumps(rows, protocol)) == rows


def test_a_list_longer_than_a_frame(read):
    rows = np.random.default_rng(0).permutation(100_000).tolist()
    assert read(pickle.dumps(rows)) == read(pickle.dumps(tuple(rows))) == rows


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([1, -3], "-3 at position 1, which is negative"),
        (torch.tensor([-1]), "-1 at position 0"),
        ([1, 2.5], "2.5 at position 1, which is not a whole"),
        (np.array([0.5]), "0.5 at position 0"),
        ([float("nan")], "nan at"),
        (np.array([np.inf]), "inf at"),
        (np.array([2**24 + 1], "f4"), "to be exact"),
        ([1, np.float32(2**24 + 1)], "to be exact"),
        ([2**63], "9223372036854775808 at"),
        (np.array([2**63], "u8"), "9223372036854775808 at"),
        ([np.float16(1), 10**5000], "too large"),
        *[(mask, "flatnonzero") for mask in ([True], [1, np.True_], np.ones(3, bool), torch.ones(3) > 0)],
        *[(kind(a=[1]), "a file of its own") for kind in (dict, collections.OrderedDict)],
        (collections.defaultdict(list), "a file of its own"),
        ([[1, 2], [3]], "Join them"),
        ([np.arange(2), np.arange(2)], "Join them"),
        (np.zeros((2, 3), int), r"shape \(2, 3\)"),
        (["12", "13"], "the text '12'"),
        (np.array(["12"]), "type 'U2'"),
        ([1, None], "None"),
        (7, "a single number"),
        (torch.utils.data.Subset([1], [0]), "subset.indices"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_index_is_named(read, value, message):
    with pytest.raises(UsageError, match=rf"rows\.pkl .*{message}"):
        read(pickle.dumps(value))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "0 bytes"),
        (b"[1, 2]", "not a pickle"),
        (b"(I01\nI00\nl.", "mask"),
        (pickle.dumps([1]) + pickle.dumps([2]), "after its first pickle"),
        (pickle.dumps(np.arange(3), 5, buffer_callback=[].append), "buffer_callback"),
        (saved(lambda file: np.save(file, ROWS)), "numpy.load"),
        (saved(lambda file: torch.save(ROWS, file)), "torch.load"),
        (saved(lambda file: torch.save(ROWS, file, _use_new_zipfile_serialization=False)), "torch.load"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_recognised(read, data, message):
    with pytest.raises(UsageError, match=rf"rows\.pkl .*{message}"):
        read(data)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_file_cut_anywhere_is_an_error(read, protocol):
    data = pickle.dumps([*range(12), np.int64(3)], protocol)
    for end in range(len(data)):
        with pytest.raises(UsageError, match=r"rows\.pkl"):
            read(data[:end])


@pytest.mark.parametrize("inside_tensor", [False, True])
def test_no_code_runs(read, tmp_path, inside_tensor):
    marker = tmp_path / "ran"
    payload = Call(os.mkdir, str(marker))
    if inside_tensor:
        storage = Call(torch.storage._load_from_bytes, pickle.dumps(payload, 2))
        payload = Call(torch._utils._rebuild_tensor_v2, storage, 0, (1,), (1,), False, None)
    for protocol in PROTOCOLS:
        with pytest.raises(UsageError, match=r"rows\.pkl refers to '\w+\.mkdir'"):
            read(pickle.dumps(payload, protocol))
    assert not marker.exists()
    with contextlib.suppress(RuntimeError):
        pickle.loads(pickle.dumps(payload))
    assert marker.exists(), "the payload should work on a bare pickle.load"


def doubling(levels):
    value = [1]
    for _ in range(levels):
        value = [value, value]
    return value


RECONSTRUCT, EMPTY_ARRAY, _ = np.arange(1).__reduce__()
BOMBS = {
    "range": (pickle.dumps(range(10**12)), "100,000,000"),
    "endless range": (pickle.dumps(range(10**30)), "100,000,000"),
    "expanded tensor": (pickle.dumps(torch.tensor(1).expand(10**12)), "100,000,000"),
    "array shape": (
        pickle.dumps(Call(RECONSTRUCT, *EMPTY_ARRAY, state=(1, (10**12,), np.dtype("O"), False, []))),
        "100,000,000",
    ),
    "array constructor": (pickle.dumps(Call(np.ndarray, (10**9,))), "another kind"),
    "bytes constructor": (pickle.dumps(Call(bytes, 10**9)), "another kind"),
    "set of a range": (pickle.dumps(Call(set, range(10**12))), "damaged"),
    "declared bytes": (b"\x80\x05\x96" + (2**40).to_bytes(8, "little") + b".", "cut short"),
    "memo slot": (b"\x80\x02Nr\xff\xff\xff\x7f.", "None"),
    "marks": (b"(" * 10**6, "32 levels"),
    "deep tuple in a set": (b"\x80\x04\x8f()" + b"\x85" * 10**6 + b"\x90.", "32 levels"),
    "deep list": (b"]" * 10**6 + b"a" * (10**6 - 1) + b".", "10,000 lists"),
    "list in itself": (b"]q\x00h\x00a.", "32 levels"),
    "doubling": (pickle.dumps(doubling(30)), "Join them"),
    "deep doubling": (pickle.dumps(doubling(60)), "32 levels"),
    "repeated array": (pickle.dumps([np.arange(10**5)] * 10**4), "Join them"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_bombs_are_refused_in_little_time_and_memory(read, name):
    data, message = BOMBS[name]
    start = time.process_time()
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match=message):
            read(data)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert time.process_time() - start < 1
    assert peak < 10**7


def test_a_shared_storage_is_decoded_once(read):
    data = pickle.dumps([torch.arange(10**6)[5]] * 5_000, 3)
    start = time.process_time()
    assert read(data) == [5] * 5_000
    assert time.process_time() - start < 1


def test_file_size_limit(read, monkeypatch):
    monkeypatch.setattr(indices, "MAX_FILE_BYTES", 10)
    with pytest.raises(UsageError, match="larger than 10 bytes"):
        read(pickle.dumps(ROWS))


SEEDS = [pickle.dumps(value, protocol) for value in [*KINDS.values(), {1, 2}] for protocol in (0, 2, 5)]


@pytest.mark.filterwarnings("ignore:invalid .*escape sequence")
@settings(quick, max_examples=400)
@given(
    st.integers(0, len(SEEDS) - 1),
    st.lists(st.tuples(st.integers(0, 999), st.integers(0, 2), st.binary(max_size=3)), max_size=3),
)
def test_damage_gives_indices_or_a_usage_error(read, seed, edits):
    data = bytearray(SEEDS[seed])
    for position, length, replacement in edits:
        position %= len(data)
        data[position : position + length] = replacement
    with contextlib.suppress(UsageError):
        assert min(read(bytes(data)), default=0) >= 0


@pytest.mark.skipif(not FEDLAB.exists(), reason="needs the FedLab partition")
def test_a_real_partition(read):
    data = FEDLAB.read_bytes()
    with pytest.raises(UsageError, match="a file of its own"):
        read(data)
