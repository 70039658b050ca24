"""Compares generated modules with eager: `python -m tests.differential --programs 10000 --seed 1 --jobs 2`.

Prints each distinct failure as a short program, and exits with 1 if there is any.
"""

import argparse
import sys

from tests.differential.search import search


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    findings = search(options.programs, options.seed, options.jobs, lambda news: print(news, flush=True))
    sys.exit(1 if findings.failures else 0)


if __name__ == "__main__":
    main()
