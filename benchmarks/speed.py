"""teachercache's speed and memory, beside the peers and as its inputs grow. It takes the best device present."""

import argparse
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

import steps
import storage
from inputs import Inputs
from processes import apart

from teachercache.runtime.devices import choose_device, describe_hardware
from teachercache.runtime.terminal import print_table

SECTIONS = ("peers", "modes", "tiny", "build", "read", "scale", "views")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="*", help="such as BabyLM's *.train. Default: random text and weights, offline")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS, help="run just these")
    parser.add_argument("--plot", type=Path, help="draw the peers into this image")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the caches for the next time, about 8 GB")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (work := options.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        inputs = apart(Inputs.of, options.corpus, work)
        facts = apart(describe_hardware, choose_device("auto"))
        facts |= {name: version(name) for name in ("torch", "transformers")}
        print_table(["", ""], [*facts.items(), ("teacher", inputs.teacher if options.corpus else "random weights")])
        runners = [partial(steps.against_peers, plot=options.plot), steps.modes, steps.tiny]
        runners += [storage.build, storage.read, storage.scale, storage.views]
        for name, runner in zip(SECTIONS, runners, strict=True):
            if name in options.only:
                print(f"\n## {name}", flush=True)
                runner(inputs)


if __name__ == "__main__":
    main()
