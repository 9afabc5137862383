"""Shuffled epochs of a cache, through the public API of whichever release is on the path."""

import sys

from clock import Clock

from teachercache import TeacherCache

if __name__ == "__main__":
    clock, cache = Clock.of_program(), TeacherCache.open(sys.argv[1])
    for epoch in range(10**9):
        clock.tick(sum(batch.labels.numel() for batch in cache.loader(epoch=epoch)))
