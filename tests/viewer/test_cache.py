import numpy as np

from stepscope.viewer.cache import Cache
from stepscope.viewer.tabs.memory.listing import Listing


def built_while_visiting(cards, most_bytes):
    """Each card's value holds 8,000 bytes of arrays."""
    cache, built = Cache(most_bytes), []

    def build(card):
        built.append(card)
        column = np.zeros(1000, np.int64)
        return [Listing({"name": column, "size": column}, {"name": ["x"]}, ("a", "b"))]

    for card in cards:
        cache.get("listing", lambda card=card: build(card), card)
    return "".join(built)


def test_what_fits_is_built_once():
    assert built_while_visiting("abcabc", 24_000) == "abc"


def test_beyond_the_limit_the_card_seen_longest_ago_is_dropped():
    assert built_while_visiting("abcadcab", 24_000) == "abcdb"


def test_a_card_and_its_baseline_stay_however_large():
    assert built_while_visiting("ababca", 1) == "abca"
