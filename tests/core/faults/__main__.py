"""Runs the simulation for as long as asked, or on one seed."""

import argparse
import itertools
from collections import Counter

from tests.core.faults.history import simulate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0, help="the first one")
parser.add_argument("--events", type=int, default=1, help="go on to further seeds until there have been so many")
arguments = parser.parse_args()

tally = Counter()
for seed in itertools.count(arguments.seed):
    tally += simulate(seed)
    if tally["events"] >= arguments.events:
        break
print(f"seeds {arguments.seed} to {seed} hold:", ", ".join(f"{count:,} {what}" for what, count in tally.most_common()))
