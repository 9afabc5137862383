"""llama.cpp's programs, which are looked for on the PATH."""

import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import ProxyHandler, Request, build_opener

import torch

from teachercache.errors import TeacherCacheError

CONVERTER = "convert_hf_to_gguf.py"
# Later builds of conda-forge leave the converter out.
INSTALL = "micromamba create -y -p ~/llama -c conda-forge 'llama.cpp=8646' && export PATH=$PATH:~/llama/bin"


def find_program(name: str) -> str:
    found = shutil.which(name)
    if found is None:
        raise TeacherCacheError(f"llama.cpp's {name} is not on the PATH. Install it with: {INSTALL}")
    return os.path.abspath(found)  # noqa: PTH100 (a link to a virtual environment's Python must stay one)


def check_type(name: str) -> str:
    """A GGUF type as llama.cpp spells it. Refuses an unknown one, and an installation that lacks a program."""
    for program in (CONVERTER, "llama-server", "llama-imatrix", "llama-perplexity", "llama-bench"):
        find_program(program)
    usage = subprocess.run([find_program("llama-quantize"), "--help"], capture_output=True, text=True).stdout
    known = re.findall(r"^ *\d+ +or +(\w+)", usage, re.MULTILINE)
    if name.upper() not in known:
        raise TeacherCacheError(f"--gguf {name}: llama.cpp has no such type. Choose from: {', '.join(known)}.")
    return name.upper()


def run_program(doing: str, program: str, *arguments: object, folder: Path | None = None) -> str:
    """Run a program to its end, and give all that it printed."""
    command = [find_program(program), *map(str, arguments)]
    done = subprocess.run(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if done.returncode:
        raise _failure(doing, done.stdout)
    return done.stdout


class LlamaServer(NamedTuple):
    url: str

    def ask(self, route: str, **fields: Any) -> Any:
        request = Request(f"{self.url}/{route}", json.dumps(fields).encode() if fields else None)
        with build_opener(ProxyHandler({})).open(request) as reply:
            return json.load(reply)


@contextmanager
def served(file: Path, context: int) -> Iterator[LlamaServer]:
    """Serve a file on the loopback interface."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [find_program("llama-server"), "--model", file, "--host", "127.0.0.1", "--port", port, "--no-warmup"]
    command += ["--ctx-size", context, "--parallel", 1, "--threads", torch.get_num_threads()]
    command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]  # so only the file rounds
    address = LlamaServer(f"http://127.0.0.1:{port}")
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        server = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        try:
            while server.poll() is None:
                with suppress(OSError):  # it is still loading
                    if address.ask("health"):
                        break
                time.sleep(0.05)
            yield address
        except OSError:
            log.seek(0)
            raise _failure("run the model", log.read()) from None
        finally:
            server.kill()
            server.wait()


def _failure(doing: str, output: str) -> TeacherCacheError:
    lines = [line.strip() for line in output.splitlines() if line.strip()] or ["it said nothing"]
    # A program's first error is its cause. The converter's is the last line of its traceback.
    errors = [line for line in lines if re.search("error loading|failed to quantize|ERROR:|ASSERT", line)]
    errors = lines[-1:] if "Traceback" in output else errors
    return TeacherCacheError(
        f"llama.cpp could not {doing}: {(errors or lines[-1:])[0][:300]}. "
        "Choose another type, or a build of llama.cpp that supports this model."
    )
