"""Images that a guard has judged once, for any number of simulated callers to send."""

from dataclasses import dataclass

from scoreguard import Verdicts
from scoreguard.images.sources import open_images
from scoreguard.monitor.entries import Glimpse


@dataclass
class Watched:
    verdicts: Verdicts
    glimpses: list

    @staticmethod
    def of(guard, images):
        glimpses = [Glimpse() for _ in images]
        notes = [each.add for each in glimpses]
        return Watched(guard.files(open_images(images), range(len(images)), notes), glimpses)

    def __len__(self):
        return len(self.verdicts)

    def joined(self, other):
        verdicts = Verdicts.join([self.verdicts, other.verdicts])
        return Watched(verdicts, self.glimpses + other.glimpses)

    def sent(self, monitor, rows, caller):
        glimpses = [self.glimpses[row] for row in rows]
        return monitor.watched(self.verdicts[rows], glimpses, [caller] * len(rows))
