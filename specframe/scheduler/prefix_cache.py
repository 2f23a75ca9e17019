"""Prefix caching: full KV pages, looked up by a hash of their tokens."""

import hashlib
import itertools
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence


def new_page_hashes(
    hashes: list[bytes], token_ids: Sequence[int], page_size: int
) -> Iterator[bytes]:
    """The hashes of the full pages that `hashes` lacks. Each is added to it as it is reached.

    A page's hash covers all tokens up to its end, and the one after it. That one counts because a
    draft model's KV at a position depends on the next token.
    """
    for page in range(len(hashes), (len(token_ids) - 1) // page_size):
        page_tokens = array("i", token_ids[page * page_size : (page + 1) * page_size + 1])
        hashes.append(hashlib.sha256(b"".join([*hashes[-1:], page_tokens])).digest())
        yield hashes[-1]


def extend_page_hashes(hashes: list[bytes], token_ids: Sequence[int], page_size: int) -> None:
    """Add all that `hashes` lacks."""
    for _ in new_page_hashes(hashes, token_ids, page_size):
        pass


class PrefixCache:
    """Cached pages are read-only and reference-counted. One that no request uses is evictable."""

    def __init__(self) -> None:
        self.evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.ref_counts: dict[int, int] = {}
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached prefix."""
        hits = itertools.takewhile(self._page_of.__contains__, hashes)
        return [self._page_of[page_hash] for page_hash in hits]

    def add(self, page_hash: bytes, page: int) -> None:
        """Cache a page that one request holds, unless its tokens are cached already."""
        if page_hash not in self._page_of and page not in self._hash_of:
            self._page_of[page_hash] = page
            self._hash_of[page] = page_hash
            self.ref_counts[page] = 1

    def acquire(self, page: int) -> None:
        self.evictable.pop(page, None)
        self.ref_counts[page] += 1

    def release(self, page: int) -> None:
        self.ref_counts[page] -= 1
        if not self.ref_counts[page]:
            self.evictable[page] = None

    def evict(self) -> int:
        page, _ = self.evictable.popitem(last=False)
        del self._page_of[self._hash_of.pop(page)]
        del self.ref_counts[page]
        return page
