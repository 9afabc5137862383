"""Seconds that `tc attribute` takes, from its start to its report: with every text to tag, and with the tags stored."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from teachercache.runtime.terminal import print_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("student", help="a file of answers")
    parser.add_argument("candidates", nargs="+", type=Path, help="a file of answers for each")
    parser.add_argument("--repeats", type=int, default=3, help="of the run with stored tags")
    options = parser.parse_args()
    command = [sys.executable, "-m", "teachercache", "attribute", "--student", options.student]
    command += [f"--teacher={path.name}={path}" for path in options.candidates]
    rows = []
    with tempfile.TemporaryDirectory() as results:
        for run in range(1 + options.repeats):
            started = time.perf_counter()
            subprocess.run([*command, "--results", results, "--name", str(run)], check=True, stdout=subprocess.DEVNULL)
            rows.append(("stored" if run else "none yet", time.perf_counter() - started))
    print_table(["tags", "seconds"], rows)


if __name__ == "__main__":
    main()
