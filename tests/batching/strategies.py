"""Random batches for property tests."""

from hypothesis import strategies as st

from rlexp.types import Continuation, Example

tokens = st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple)  # so that prefixes recur
continuations = st.lists(tokens.map(Continuation), min_size=1, max_size=4).map(tuple)
batches = st.lists(st.builds(Example, tokens, continuations), min_size=1, max_size=5)


def sequences(examples):
    return [(example.prompt, c.ids) for example in examples for c in example.continuations]
