"""Hashes of Python values depend on their code and data, and on nothing else."""

from hypothesis import given
from hypothesis import strategies as st

from nilmbench.plugins.object_hash import ObjectHasher

NESTED_VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3) | st.frozensets(st.text(max_size=2)),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(st.just("a"), inner),
)


@given(first=NESTED_VALUES, second=NESTED_VALUES)
def test_hashes_are_equal_only_for_equal_values(first, second):
    assert (ObjectHasher(first).key == ObjectHasher(second).key) == (first == second)
    assert ObjectHasher(first).key == ObjectHasher(eval(repr(first))).key


def test_local_import_after_constant_is_detected():
    def predict():
        unit = "W"
        from json import decoder

        return decoder, unit

    assert "json.decoder" in ObjectHasher(predict).modules


def test_evaluating_annotations_keeps_hash():
    class AnnotatedModel:
        alpha: float = 1.0

    original_key = ObjectHasher(AnnotatedModel).key
    assert AnnotatedModel.__annotations__ == {"alpha": float}
    assert ObjectHasher(AnnotatedModel).key == original_key
