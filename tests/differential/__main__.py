"""`python -m tests.differential FIRST LAST [--edits]` tries those seeds.

With --edits it tries export and the edits, and else the other verbs.
One seed also prints its model.
"""

import logging
import sys
import tempfile
from pathlib import Path

from tests.differential import edits
from tests.differential.generator import generate
from tests.differential.verbs import Tally, try_seed

OUTCOMES = ("right", "marked", "refused", "unhinted", "wrong")


def main(first, last, for_edits):
    logging.disable(logging.CRITICAL)
    tally = Tally()
    for seed in range(first, last + 1):
        with tempfile.TemporaryDirectory() as folder:
            if first == last:
                case = generate(seed, Path(folder), for_edits=for_edits)
                print(
                    case.source, f"# {case.mode}, shows its source: {case.shows_source}", sep="\n"
                )
            (edits.try_seed if for_edits else try_seed)(seed, Path(folder), tally)
    for verb, seed, what in sorted(tally.wrong):
        print(f"{verb}, seed {seed}: {what}")
    print(f"\n{'':14}" + "".join(f"{outcome:>10}" for outcome in OUTCOMES))
    for verb in dict.fromkeys(verb for verb, _ in tally.counts):
        print(f"{verb:14}" + "".join(f"{tally.counts[verb, own]:>10}" for own in OUTCOMES))
    print(f"\nUnmarked wrong results: {tally.total('wrong')}")
    unhinted = tally.counts["capture", "unhinted"]
    print(f"Returned tensors that nothing in the graph hints at: {unhinted}")
    return 1 if tally.wrong else 0


if __name__ == "__main__":
    seeds = [word for word in sys.argv[1:] if word != "--edits"]
    if len(seeds) != 2 or not all(map(str.isdecimal, seeds)):
        sys.exit(__doc__)
    sys.exit(main(*map(int, seeds), for_edits="--edits" in sys.argv))
