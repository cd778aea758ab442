"""Runs the stateful property test at length, or shows that it finds faults that are put back in.

python -m benchmarks.histories --histories 2000
python -m benchmarks.histories --mutations
"""

import argparse
import gc
import itertools
import logging
import sys
import time
import traceback

import jax

from benchmarks.histories import machine
from benchmarks.histories.mutations import MUTATIONS

_HISTORIES_PER_SEED = 50
_MAX_FAILURES = 10


def campaign(histories, first_seed, shrink):
    """Yields each seed with its failure, or None, until this many histories have passed."""
    machine.COUNTS.clear()
    for seed in itertools.count(first_seed):
        if (left := histories - machine.COUNTS["histories"]) <= 0:
            return
        try:
            machine.check(min(left, _HISTORIES_PER_SEED), seed, shrink)
        except Exception as error:
            yield seed, error
        else:
            yield seed, None


def finds(name, histories, seed):
    with MUTATIONS[name]():
        for _, error in campaign(histories, seed, shrink=False):
            if error:
                passed, reason = machine.COUNTS["histories"], str(error).strip()[:150]
                print(f"{name}: found after {passed} histories. {type(error).__name__}: {reason}")
                print(*getattr(error, "__notes__", ()), sep="\n", end="\n\n", flush=True)
                return True
    print(f"{name}: NOT found in {histories} histories.")
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--histories", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0, help="the first of the seeds used")
    parser.add_argument("--mutations", nargs="*", choices=MUTATIONS, help="by default, all")
    parser.add_argument("--no-shrink", action="store_true", help="report a failure as it was drawn")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 4)
    logging.getLogger("optax_ranger").setLevel(logging.ERROR)
    gc.freeze()  # Otherwise much of the time goes into walking the imported modules.
    if options.mutations is not None:
        names = options.mutations or MUTATIONS
        found = [finds(name, options.histories, options.seed) for name in names]
        return int(not all(found))
    failures = 0
    for seed, error in campaign(options.histories, options.seed, not options.no_shrink):
        if error:
            failures += 1
            traceback.print_exception(error, limit=-4)
        print(f"seed {seed}: {machine.COUNTS['histories']} passed, {failures} failed", flush=True)
        if failures == _MAX_FAILURES:
            break
    for event, count in sorted(machine.COUNTS.items()):
        print(f"{count:6} {event}")
    print(f"{time.process_time():.0f} s of CPU time, with JAX {jax.__version__}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
