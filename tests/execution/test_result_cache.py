"""Round trips through the result cache, and its detection of damage."""

import dataclasses

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nilmbench.execution.cache import ResultCache, SearchPoint, TrialResult


@st.composite
def draw_arrays(draw):
    name = draw(st.text("aé_/", min_size=1, max_size=70))
    row_count = draw(st.sampled_from([0, 3, 70_000]))
    values = np.arange(2 * row_count).reshape(-1, 2).astype(draw(st.sampled_from(["f8", "M8[ns]", "U3"])))
    return {name: values, "transposed": values.T, "scalar": np.array(1.5)}


@given(draw_arrays())
def test_arrays_are_returned_aligned_and_read_only(tmp_path_factory, arrays):
    cache = ResultCache(tmp_path_factory.mktemp("cache"))
    for result in (cache.put("key", TrialResult({}, arrays)), cache.get("key")):
        np.testing.assert_equal(dict(result.arrays), arrays)
        assert all(array.flags.aligned and not array.flags.writeable for array in result.arrays.values())
    with np.load(cache.directory / "key.npz") as archive:
        np.testing.assert_equal({name: archive[name] for name in arrays}, arrays)


@given(draw_arrays())
def test_corrupted_entry_is_a_miss(tmp_path_factory, arrays):
    cache = ResultCache(tmp_path_factory.mktemp("cache"))
    cache.put("key", TrialResult({}, arrays))
    path = cache.directory / "key.npz"
    path.write_bytes(path.read_bytes().replace(np.array(1.5).tobytes(), np.array(2.5).tobytes()))
    assert cache.get("key") is None


def test_fields_round_trip(tmp_path):
    points = [SearchPoint("search", {"depth": 2}, 1 / 3, 0.5)]
    result = TrialResult({"rows": 9}, log="output", hardware="CPU", node="serial", score=0.25, search_points=points)
    ResultCache(tmp_path).put("key", result)
    cached = ResultCache(tmp_path).get("key")
    assert dataclasses.replace(cached, arrays={}) == result
    assert cached.search_points[0].data_fraction == 1 / 3


def test_entry_of_the_previous_release_is_a_miss_and_can_be_cleared(tmp_path):
    header = b'{"key": "key", "arrays": [], "facts": {"rows": 9}}'
    np.savez(tmp_path / "key.npz", facts=np.frombuffer(header, np.uint8))
    cache = ResultCache(tmp_path)
    assert cache.get("key") is None
    cache.clear()
    assert not list(tmp_path.iterdir())
