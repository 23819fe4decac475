"""Each peer's fastest setting on the CPU of docs/performance.md, as `--all-settings` finds it."""

import collections

FASTEST_ON_CPU = collections.defaultdict(list)
