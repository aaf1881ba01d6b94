import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from stepscope.store.nesting import innermost, nest

intervals = st.lists(st.tuples(st.integers(0, 1), st.integers(0, 30), st.integers(0, 12)))


@settings(derandomize=True, deadline=None)
@given(intervals)
def test_nesting_matches_a_plain_stack(rows):
    threads, starts, lengths = np.array(rows, np.int64).reshape(-1, 3).T
    ends = starts + lengths
    expected, stack = {}, []
    for i in sorted(range(len(rows)), key=lambda i: (threads[i], starts[i], -ends[i])):
        while stack and (threads[stack[-1]] != threads[i] or ends[stack[-1]] <= starts[i]):
            stack.pop()
        expected[i] = (stack[-1] if stack else -1, len(stack))
        stack.append(i)

    assert dict(enumerate(zip(*nest(threads, starts, ends), strict=True))) == expected


def test_moment_lies_in_the_innermost_interval_of_its_thread():
    threads, starts, ends = np.array([[1, 1, 2], [0, 2, 0], [10, 4, 10]])

    found = innermost(threads, starts, ends, np.array([1, 1, 1, 2]), np.array([2, 4, 10, 3]))

    assert found.tolist() == [1, 0, -1, 2]
