"""Every feature in `benchmarks/features`, with a case for each area."""

import pkgutil
from functools import partial

from benchmarks import features

for _, area, _ in pkgutil.iter_modules(features.__path__):
    globals()[area] = partial(features.measure, area)
    vars(globals()[area]).update(
        __name__=area,
        __doc__="Speed is the other side's time over ours.",
        suite=__name__,
        threads=1,
    )
