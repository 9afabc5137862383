"""The three public benchmarks: their pinned files, their credit and terms, and their download."""

from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from teachercache.errors import TeacherCacheError, gist
from teachercache.runtime.terminal import progress


@dataclass(frozen=True)
class Published:
    name: str
    title: str
    pairs: int
    credit: str
    terms: str
    repository: str  # on GitHub
    commit: str
    folder: str  # in the repository

    @property
    def hashes(self) -> dict[str, str]:
        """The SHA-256 of each file, by its name."""
        lines = (files("teachercache") / "data" / f"{self.name}.sha256").read_text(encoding="utf-8").splitlines()
        return {name: digest for digest, name in map(str.split, lines)}


PUBLISHED = {
    benchmark.name: benchmark
    for benchmark in (
        Published(
            name="blimp",
            title="BLiMP",
            pairs=67_000,
            credit="Warstadt et al. (2020)",
            terms="CC BY 4.0",
            repository="alexwarstadt/blimp",
            commit="3e56b06fcabca9b30822fc66435fca6b1aa40bb1",
            folder="data",
        ),
        Published(
            name="zorro",
            title="Zorro",
            pairs=46_000,
            credit="Huebner et al. (2021)",
            terms="MIT",
            repository="phueb/Zorro",
            commit="687ba433e91a3815e8204a8fc0cf0577303b1660",
            folder="sentences/babyberta",
        ),
        Published(
            name="linzen",
            title="Linzen",
            pairs=7_489,
            credit="Linzen et al. (2016), as filtered by Gulordava et al. (2018)",
            terms="CC BY-NC 4.0, for non-commercial use only",
            repository="facebookresearch/colorlessgreenRNNs",
            commit="dbffbf0f2ef86c50bac204d7a2292862e1c6036f",
            folder="data/linzen_testset",
        ),
    )
}


def fetch_benchmark(name: str, out: str | Path | None = None, mirror: str | None = None) -> Path:
    """Download missing or damaged files and return their folder. `mirror` is the URL of a folder with the files."""
    import pooch

    if name not in PUBLISHED:
        raise TeacherCacheError(f"There is no benchmark {name!r}. Choose from: {', '.join(PUBLISHED)}.")
    source = PUBLISHED[name]
    folder = pooch.os_cache("teachercache") / name if out is None else Path(out).expanduser()
    url = mirror or f"https://raw.githubusercontent.com/{source.repository}/{source.commit}/{source.folder}"
    by_hand = (
        f"Get the files from https://github.com/{source.repository}/tree/{source.commit}/{source.folder} "
        f"and pass their folder as --{name} DIR."
    )
    pooch.get_logger().setLevel("WARNING")
    with progress(f"Fetching {source.title}", len(source.hashes), "files") as advance:
        for file, digest in source.hashes.items():
            if out is not None and (folder / file).exists() and pooch.file_hash(str(folder / file)) != digest:
                raise TeacherCacheError(f"{folder / file} is not the published file. Move it, or choose another --out.")
            try:
                pooch.retrieve(f"{url.rstrip('/')}/{file}", digest, file, folder)
            except (OSError, ValueError) as error:  # a fault of the network, and a wrong hash
                raise TeacherCacheError(f"Cannot fetch {file} from {url} ({gist(error)}). {by_hand}") from None
            advance(1)
    return folder
