"""Images that a guard has judged once, for any number of simulated callers to send."""

import copy

import torch

from scoreguard import Verdicts
from scoreguard.images.sources import open_images
from scoreguard.monitor.entries import Glimpses


class Watched:
    def __init__(self, guard, images):
        self.glimpses = Glimpses(len(images))
        self.verdicts = guard.files(open_images(images), range(len(images)), self.glimpses)

    def __len__(self):
        return len(self.verdicts)

    def joined(self, other):
        both = copy.copy(self)
        both.glimpses, both.verdicts = Glimpses(0), Verdicts.join([self.verdicts, other.verdicts])
        both.glimpses.miniatures = torch.cat([self.glimpses.miniatures, other.glimpses.miniatures])
        both.glimpses.hashes = self.glimpses.hashes + other.glimpses.hashes
        return both

    def sent(self, monitor, rows, caller):
        chosen = Glimpses(0)
        chosen.miniatures = self.glimpses.miniatures[rows]
        chosen.hashes = [self.glimpses.hashes[row] for row in rows]
        return monitor.watched(self.verdicts[rows], chosen, [caller] * len(rows))
