"""The text: an English dictionary, cut into windows that are each read at most once.

It is the GNU Collaborative International Dictionary of English 0.48 (GPL 2 or later), which
derives from Webster's Revised Unabridged Dictionary of 1913 and from WordNet, and was prepared by
MICRA, Inc. under Patrick Cassidy. Debian's package dict-gcide holds it.
"""

import gzip
import re

import numpy as np

CONTEXT, VOCABULARY = 32, 96
_HELD_OUT = 2048  # Windows.
_SOURCE_NOTE = re.compile(rb"^ *\[(1913 Webster|WordNet|PJC|Webster 1913).*\]$", re.MULTILINE)


def read(path):
    """The training and the validation windows, of CONTEXT + 1 characters, which do not overlap."""
    text = b" ".join(_SOURCE_NOTE.sub(b"", gzip.decompress(path.read_bytes())).split())
    tokens = np.minimum(np.frombuffer(text, np.uint8) - ord(" "), VOCABULARY - 1)
    windows = tokens[: len(tokens) - len(tokens) % (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
    windows = np.random.default_rng(0).permutation(windows)
    return windows[_HELD_OUT:], windows[:_HELD_OUT]


def batches(windows, seed, steps, batch_size):
    """Of shape (steps, batch_size, CONTEXT + 1). A shorter run reads a longer one's first part."""
    order = np.random.default_rng(seed).permutation(len(windows))
    return windows[order[: steps * batch_size]].reshape(steps, batch_size, -1)
