"""Compares streamed files with those of `safetensors`, which release 0.1.0 called on whole arrays."""

import json
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from registry.formats import array_file, arrays, nesting
from registry.formats.arrays import build_array_file, decode_arrays, encode_arrays
from tests.registry.memory import MB, measure_peak_bytes

NUMERIC_DTYPES = [*"?bBhHiIlLqQefd", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
LAYOUTS = [lambda a: a, lambda a: a.T, np.flip, lambda a: a[..., ::2] if a.ndim else a]
shapes = hnp.array_shapes(min_dims=0, min_side=0, max_side=4)
characters = st.characters() | st.sampled_from('"\\/\x7f\b\x1f\u2028\ud83d\ude00\U0001f600\uffff')
names = st.text(
    characters.filter(lambda c: c != "\0" and not "\ud800" <= c <= "\udfff"), min_size=1, max_size=3
)


@st.composite
def generate_array(draw):
    shape, kind = (
        draw(shapes),
        draw(st.sampled_from([*NUMERIC_DTYPES, ">i2", ">f8", "M8[us]", ">M8[D]", object])),
    )
    if kind is object:
        array = draw(hnp.arrays(object, shape, elements=st.none() | st.text(characters, max_size=5)))
    else:
        size = int(np.prod(shape)) * np.dtype(kind).itemsize
        array = np.frombuffer(draw(st.binary(min_size=size, max_size=size)), kind).reshape(shape)
    return np.asarray(draw(st.sampled_from(LAYOUTS))(array), array.dtype)


def encode_with_safetensors(named_arrays, extra_tensors=()):
    tensors = dict(extra_tensors)
    for name, array in named_arrays.items():
        if array.dtype == object:
            tensors[f"text:{name}"] = np.frombuffer(json.dumps(array.tolist()).encode(), np.uint8)
            continue
        array = array.astype(array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="), "C")
        if array.dtype.kind == "M":
            name, array = f"__metadata__:{array.dtype.name}:{name}", array.view(np.int64)
        tensors[name] = array
    return safetensors.numpy.save(tensors)


def patch_chunk_size(size):
    return mock.patch.multiple(arrays, CHUNK_BYTES=size, _MAX_BATCH_TEXTS=size // 4), mock.patch.object(
        array_file, "CHUNK_BYTES", size
    )


@settings(max_examples=200)
@given(st.dictionaries(names, generate_array(), max_size=5), st.sampled_from([8, 24, 1 << 20]))
def test_a_streamed_file_has_the_same_bytes_as_safetensors(named_arrays, chunk):
    text_patch, number_patch = patch_chunk_size(chunk)
    with text_patch, number_patch:
        file = build_array_file(named_arrays)
        assert (
            b"".join(file.iter_chunks())
            == b"".join(file.iter_chunks())
            == encode_with_safetensors(named_arrays)
        )
    assert file.size == len(encode_with_safetensors(named_arrays))


def test_dtypes_are_ordered_in_the_file_as_in_safetensors():
    for order in (NUMERIC_DTYPES, NUMERIC_DTYPES[::-1]):
        named_arrays = {f"{index:02}": np.ones(3, kind) for index, kind in enumerate(order)}
        assert encode_arrays(named_arrays) == encode_with_safetensors(named_arrays)


@given(st.dictionaries(st.text(characters, max_size=3) | st.integers(0, 2), generate_array(), max_size=3))
def test_a_nested_file_has_the_same_bytes_as_safetensors(state):
    values = {"state": state, "groups": [{"rate": 0.1, "own": tuple(state.values())}]}
    outline, leaves = nesting.flatten_nested_values(values)
    extra_tensors = {"__metadata__:outline": np.frombuffer(outline, np.uint8)}
    assert encode_arrays(values) == encode_with_safetensors(leaves, extra_tensors)


@given(st.dictionaries(names, generate_array(), max_size=4))
def test_arrays_that_share_a_writable_file_are_aligned_and_equal_to_copies(named_arrays):
    content = memoryview(bytearray(encode_arrays(named_arrays)))
    shared, copied = decode_arrays(content), decode_arrays(bytes(content))
    assert encode_arrays(shared) == encode_arrays(copied)
    for array in shared.values():
        assert array.flags.aligned and array.flags.writeable and array.flags.c_contiguous
        assert array.dtype == object or not array.size or np.shares_memory(array, np.asarray(content))


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: content[:-1],
        lambda content: content + b" ",
        lambda content: content.replace(b"[8,16]", b"[0,8] "),
        lambda content: content.replace(b"[1]", b"[2]"),
        lambda content: b"some text that is no file of arrays",
    ],
)
def test_a_file_that_contradicts_its_header_is_not_read(corrupt):
    with pytest.raises(ValueError):
        decode_arrays(corrupt(encode_arrays({"a": [1.0], "b": [2.0]})))


@pytest.mark.parametrize(
    "create_array",
    [
        lambda: np.zeros((2000, 5000), ">f4").T,
        lambda: np.zeros((1, 2, 10_000_000), np.float32)[..., ::2],
        lambda: np.array(["a long text " * 1000] * 3400, object),
    ],
)
def test_a_large_array_is_converted_in_chunks(create_array):
    array, sizes = create_array(), []
    assert (
        measure_peak_bytes(lambda: sizes.extend(map(len, build_array_file({"x": array}).iter_chunks())))
        < 8 * MB
    )
    assert sum(sizes) > 40 * MB
