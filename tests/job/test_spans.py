import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulane.errors import BadInput
from gpulane.job.spans import chosen, holds, listed, numbers_in, spans_of, tasks_text


@settings(max_examples=40)
@given(st.sets(st.integers(0, 30), min_size=1))
def test_spans_hold_their_numbers_and_are_read_as_they_are_listed(numbers):
    spans = spans_of(numbers)
    assert numbers_in(spans) == numbers == {n for n in range(-1, 33) if holds(spans, n)}
    assert chosen(listed(spans)) == chosen(numbers) == spans


def test_lists_and_ranges_may_overlap():
    assert chosen(["7, 3", "5 - 7", 0]) == [(0, 1), (3, 4), (5, 8)]
    assert (chosen(0), tasks_text([3]), tasks_text([3, 4])) == ([(0, 1)], "task 3", "tasks 3-4")


@pytest.mark.parametrize("bad", ["", "3,", "7-5", "-1", -1, "1-", "a", "1.5", True, [], "9" * 19])
def test_what_names_no_tasks_is_refused(bad):
    with pytest.raises(BadInput):
        chosen(bad)
