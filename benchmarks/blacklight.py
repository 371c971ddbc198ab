"""Blacklight, from Li et al., "Scalable Defense for Neural Networks against Query-Based Black-Box
Attacks" (2022), with the paper's settings. A polynomial hash stands in for SHA-3, for speed."""

from collections import Counter, defaultdict

import numpy as np

QUANTUM, KEPT, THRESHOLD = 50, 50, 25


class Blacklight:
    def __init__(self):
        rng = np.random.default_rng(0)
        self.salt, self.factors = rng.integers(256), rng.integers(2**63, size=50, dtype=np.uint64)
        self.queries, self.count = defaultdict(list), 0

    def fingerprint(self, image):
        """The largest hashes of all windows on the coarsely rounded pixels."""
        levels = np.rint(image.transpose(1, 2, 0) * 255).ravel().astype(np.uint64)
        coarse = (levels + np.uint64(self.salt)) % 255 // QUANTUM
        width = 20 if image.shape[1] <= 32 else 50
        windows = np.lib.stride_tricks.sliding_window_view(coarse, width)
        hashes = np.unique(windows @ (self.factors[:width] * 2 + 1))
        return hashes[-KEPT:].tolist()

    def matches(self, image):
        """Whether it shares enough hashes with one earlier query. It is then remembered."""
        shared = Counter()
        for value in self.fingerprint(image):
            shared.update(self.queries[value])
            self.queries[value].append(self.count)
        self.count += 1
        return max(shared.values(), default=0) > THRESHOLD
