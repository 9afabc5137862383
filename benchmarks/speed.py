"""teachercache's speed and memory, beside the peers and as its inputs grow. It takes the best device present.

A section whose data is not given runs on random text and random weights of the same shapes, with no network.
"""

import argparse
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path

import jobs
import steps
import storage
from inputs import Inputs
from processes import apart

from teachercache.runtime.devices import choose_device, describe_hardware
from teachercache.runtime.terminal import print_table

ON_SENTENCES = [steps.sentences, steps.modes, storage.build, storage.read, storage.scale, storage.views]
SECTIONS = ["chat", "small", *(section.__name__ for section in ON_SENTENCES)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="*", help="sentences, such as BabyLM's *.train")
    parser.add_argument("--chats", nargs="+", default=[], help="conversations, for the chat job")
    parser.add_argument("--documents", nargs="+", default=[], help="documents, for the small student")
    parser.add_argument("--distillkit", type=Path, help="the python of an environment that has DistillKit")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS, help="run just these")
    parser.add_argument("--plot", type=Path, help="draw the chat job into this image")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the caches for the next time, about 12 GB")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = (options.keep or Path(scratch)).absolute()
        work.mkdir(parents=True, exist_ok=True)
        facts = apart(describe_hardware, choose_device("auto"))
        print_table(["", ""], (facts | {name: version(name) for name in ("torch", "transformers")}).items())
        inputs = cache(lambda: apart(Inputs.of, options.corpus, work))
        runners = [lambda: jobs.chat(options.chats, work, options.distillkit, options.plot)]
        runners += [lambda: jobs.small(options.documents, work)]
        runners += [lambda section=section: section(inputs()) for section in ON_SENTENCES]
        for name, runner in zip(SECTIONS, runners, strict=True):
            if name in options.only:
                print(f"\n## {name}", flush=True)
                runner()


if __name__ == "__main__":
    main()
