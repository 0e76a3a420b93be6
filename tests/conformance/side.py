"""Runs one suite in this process, watched or not, and appends a record for each group of cases to a file.

A suite is a module with:
  groups()       the names of its groups
  cases(group)   a name and a function for each case
  tensor(value)  a description of the framework's own tensor, or None
  touch()        runs one op, to show that the framework is still watched
"""

import hashlib
import importlib
import json
import pickle
import re
import sys
import time

from outcomes import outcome_of


def chosen(names, count, seed, pattern):
    matching = (name for name in names if re.search(pattern, name))
    shuffled = sorted(matching, key=lambda name: hashlib.sha1(f"{seed} {name}".encode()).digest())
    return sorted(shuffled[:count])


def touch_under_watch(suite):
    import whynan

    with whynan.watch() as run:
        suite.touch()
    report = run.to_dict()
    return {"ops": report["ops"], "unwatched": [gap["what"] for gap in report["unwatched"]]}


def main(module, records, is_watched, done, **choice):
    suite = importlib.import_module(module)
    with open(records, "ab", buffering=0) as file:
        for group in chosen(suite.groups(), **choice):
            if group in done:
                continue
            file.write(pickle.dumps((group, None)))  # which stands if the process dies
            start = time.monotonic()
            cases = {name: outcome_of(case, suite.tensor) for name, case in suite.cases(group)}
            watch = touch_under_watch(suite) if is_watched else suite.touch()
            record = {"cases": cases, "watch": watch, "seconds": time.monotonic() - start}
            file.write(pickle.dumps((group, record)))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
