import ml_dtypes
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from registry import CheckError, InputError
from registry.formats.arrays import decode_arrays, encode_arrays, to_numeric_or_string_array
from registry.formats.hashing import hash_bytes
from registry.store.store import Store

dtypes = hnp.boolean_dtypes() | hnp.integer_dtypes() | hnp.unsigned_integer_dtypes() | hnp.floating_dtypes()


@given(hnp.arrays(dtypes, hnp.array_shapes(min_dims=0, min_side=0)), st.lists(st.text(), min_size=1))
def test_arrays_and_text_round_trip(array, texts):
    decoded = decode_arrays(encode_arrays({"numbers": array, "transposed": array.T, "texts": texts}))
    np.testing.assert_array_equal(decoded["numbers"], array)
    np.testing.assert_array_equal(decoded["transposed"], array.T)
    assert decoded["numbers"].shape == array.shape
    assert decoded["texts"].tolist() == texts


def test_the_order_of_names_and_the_memory_layout_do_not_change_the_bytes():
    a, b = np.arange(6).reshape(2, 3), np.ones(2)
    assert encode_arrays({"a": a, "b": b}) == encode_arrays({"b": b, "a": np.asfortranarray(a)})


def test_one_pixel_of_the_last_image_changes_the_hash():
    images = np.zeros((20000, 28, 28), "uint8")
    before = hash_bytes(encode_arrays({"x": images}))
    images[-1, -1, -1] = 1
    assert hash_bytes(encode_arrays({"x": images})) != before


@pytest.mark.parametrize(
    "value", [{1}, b"bytes", [1j], np.array([1j]), {"a": print}, {print: 1}, np.array(["a", 1], object)]
)
def test_what_would_need_a_pickle_is_refused(value):
    with pytest.raises(InputError, match='"odd') as refusal:
        encode_arrays({"odd": value})
    assert "odd" not in refusal.value.without_values


def test_a_dict_that_contains_itself_is_refused():
    loop = {}
    loop["self"] = loop
    with pytest.raises(InputError, match="contain themselves"):
        encode_arrays(loop)


def to_comparable(value):
    """Return a representation of `value` that is equal only if types, order and bits are equal."""
    if isinstance(value, dict):
        return dict, [(to_comparable(key), to_comparable(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(to_comparable, value))
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    return repr(value)


narrow_dtypes = st.sampled_from([ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
native_dtypes = dtypes.map(lambda dtype: dtype.newbyteorder("=")) | hnp.datetime64_dtypes(endianness="=")
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=4)
keys = st.sampled_from([0, "0", "a", "a/0", "text:a", "__metadata__", "", "\ud800", None, 1.5, (1, "b")])
leaves = (
    scalars
    | hnp.arrays(native_dtypes, hnp.array_shapes(min_dims=0, min_side=0))
    | native_dtypes.flatmap(hnp.from_dtype)
)
nested_values = st.recursive(
    leaves,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner),
    max_leaves=12,
)


@given(st.dictionaries(keys, nested_values))
@example({0: "\ud800\udc00"})
def test_nested_values_round_trip_with_their_types_and_bits(values):
    values["state"] = {0: np.arange(2), "0": np.arange(3), 1: 2**200}
    assert to_comparable(decode_arrays(encode_arrays(values))) == to_comparable(values)


@given(narrow_dtypes, hnp.arrays("uint16", (3, 2)))
def test_narrow_floats_keep_their_type_and_bits(dtype, bits):
    weights = bits.view(dtype).T
    assert to_comparable(decode_arrays(encode_arrays({"w": weights}))) == to_comparable({"w": weights})


def test_narrow_floats_are_widened_to_compute_with():
    scores = to_numeric_or_string_array("scores", np.array([0.5, -3], ml_dtypes.bfloat16))
    assert (scores.dtype, scores.tolist()) == (np.float32, [0.5, -3])


@given(hnp.arrays(hnp.datetime64_dtypes(), 3), st.lists(st.none() | st.text()))
def test_datetimes_and_missing_text_round_trip(times, texts):
    decoded = decode_arrays(encode_arrays({"a:b": times, "texts": np.array(texts, object)}))
    np.testing.assert_array_equal(decoded["a:b"], times)
    assert decoded["texts"].tolist() == texts


def test_lists_and_numbers_become_arrays_unless_a_sibling_value_is_not_an_array():
    flat = {"epoch": 3, "rates": [0.1]}
    assert to_comparable(decode_arrays(encode_arrays(flat))) == to_comparable(
        {"epoch": np.array(3), "rates": np.array([0.1])}
    )
    assert to_comparable(decode_arrays(encode_arrays(flat | {"best": None}))) == to_comparable(
        flat | {"best": None}
    )


def test_the_store_refuses_changed_and_missing_files_and_a_put_repairs_them(tmp_path):
    store = Store(str(tmp_path))
    digest = store.put(b"weights")
    (file,) = tmp_path.rglob(digest)
    file.write_bytes(b"weightz")
    with pytest.raises(CheckError, match="changed"):
        store.get(digest)
    assert store.get(store.put(b"weights")) == b"weights"
    file.unlink()
    with pytest.raises(CheckError, match="missing"):
        store.get(digest)
