"""Builds the back ends that the tests would build on first use, side by side: python -m tests.prebuild

Otherwise every test process that needs one waits, idle, for the first to finish it.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

from tests import emulator
from tests.kernels import targets

if __name__ == "__main__":
    builds = [functools.partial(emulator.backend, sanitize=sanitize) for sanitize in (True, False)]
    builds += [target.make_backend for target in targets.cpu_builds()]
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda build: build(), builds))
