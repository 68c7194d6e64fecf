"""A folder at an fsspec URL, such as `s3://bucket/run`, which reads as a local one does."""

import io
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast

from gradsight._core.errors import GradsightError

_FRESH = 2.0  # seconds for which a listing is good, since one question asks for it many times
_BLOCK = 2**18  # bytes that one request fetches
_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}


def located(dir: str | os.PathLike[str]) -> Path:
    """A local folder as it was given, or a `RemotePath`. `Path` makes one slash of a URL's two."""
    if isinstance(dir, RemotePath):
        return cast(Path, dir.as_root())
    if not (url := re.match(r"([a-z][a-z0-9+]+):/+(.*)", os.fspath(dir))):
        return Path(dir)
    if url[1] == "file":
        return Path("/", url[2])
    return cast(Path, RemotePath.at(url[1], url[2].rstrip("/")))


def is_remote(path: object) -> bool:
    return isinstance(path, RemotePath)


@contextmanager
def as_os_errors() -> Iterator[None]:
    """Turn whatever a store's client raises into an OSError."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error


@dataclass(eq=False)
class _Listing:
    """All the files below a run. One request gives them as they were at one moment."""

    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    due: float = 0.0


@dataclass(frozen=True)
class RemotePath:
    """Has those methods of `Path` that reading a run needs."""

    protocol: str
    path: PurePosixPath  # as the file system wants it
    fs: Any = field(compare=False)
    root: PurePosixPath = field(compare=False)
    _listing: _Listing = field(compare=False, default_factory=_Listing)

    @classmethod
    def at(cls, protocol: str, place: str) -> "RemotePath":
        url = f"{protocol}://{place}"
        try:
            from fsspec.core import url_to_fs

            fs, path = url_to_fs(url, use_listings_cache=False)
        except ImportError as error:
            packages = _PACKAGES.get(protocol, "fsspec")
            raise GradsightError(
                f"'{url}' needs a package that is missing ({error}). Install it with: "
                f"pip install {packages}"
            ) from None
        except Exception as error:  # noqa: BLE001  # each store's client has errors of its own
            raise GradsightError(
                f"Cannot use '{url}' ({error}). Give a folder, or a URL that fsspec knows, such as "
                "s3://bucket/run, and install its package, such as s3fs."
            ) from None
        return cls(protocol, PurePosixPath(path), fs, PurePosixPath(path))

    def __str__(self) -> str:
        return f"{self.protocol}://{str(self.path).lstrip('/')}"

    __fspath__ = __str__

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __truediv__(self, name: str) -> "RemotePath":
        return replace(self, path=self.path / name)

    def __lt__(self, other: "RemotePath") -> bool:
        return self.path < other.path

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def stem(self) -> str:
        return self.path.stem

    @property
    def parent(self) -> "RemotePath":
        return replace(self, path=self.path.parent)

    def with_suffix(self, suffix: str) -> "RemotePath":
        return replace(self, path=self.path.with_suffix(suffix))

    def resolve(self) -> "RemotePath":
        return self

    absolute = expanduser = resolve

    def as_root(self) -> "RemotePath":
        """The same path, with a fresh listing of its own."""
        return replace(self, root=self.path, _listing=_Listing())

    def is_file(self) -> bool:
        return str(self.path) in self._files()

    def is_dir(self) -> bool:
        return any(name.startswith(f"{self.path}/") for name in self._files())

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def glob(self, pattern: str) -> list["RemotePath"]:
        start = f"{self.path}/"
        below = (name.removeprefix(start) for name in self._files() if name.startswith(start))
        depth = pattern.count("/")
        return [self / x for x in below if x.count("/") == depth and fnmatchcase(x, pattern)]

    def modified(self) -> float:
        with as_os_errors():
            known = self._info().get("LastModified") or self.fs.modified(str(self.path))
        return known.timestamp()

    def read_bytes(self) -> bytes:
        return self._fetch(_whole, str(self.path), repr(self._info()))

    def open(self, mode: str = "rb") -> IO[bytes]:
        """Fetches only the parts that are read."""
        return io.BufferedReader(_Ranges(self, self._info()["size"]))

    def block(self, place: int) -> bytes:
        return self._fetch(_block, str(self.path), repr(self._info()), place)

    def _fetch(self, fetch: Any, *what: Any) -> bytes:
        try:
            with as_os_errors():
                return fetch(self.fs, *what)
        except FileNotFoundError:
            self._listing.due = 0.0  # it was merged into a file that we have yet to see
            raise

    def _info(self) -> dict[str, Any]:
        if (info := self._files().get(str(self.path))) is None:
            raise FileNotFoundError(f"there is no '{self}'")
        return info

    def _files(self) -> dict[str, dict[str, Any]]:
        listing = self._listing
        if time.monotonic() >= listing.due:
            try:
                with as_os_errors():
                    listing.files = self.fs.find(str(self.root), detail=True)
            except FileNotFoundError:
                listing.files = {}
            except OSError as error:
                raise GradsightError(
                    f"Cannot reach '{replace(self, path=self.root)}' ({error}). Check the address, "
                    "the network and the credentials."
                ) from None
            listing.due = time.monotonic() + _FRESH
        return listing.files


# `version` is what the listing says of the file, so that one that was replaced is fetched anew.


@lru_cache(maxsize=64)
def _whole(fs: Any, path: str, version: str) -> bytes:
    return fs.cat_file(path)


@lru_cache(maxsize=512)
def _block(fs: Any, path: str, version: str, place: int) -> bytes:
    return fs.cat_file(path, start=place * _BLOCK, end=(place + 1) * _BLOCK)


class _Ranges(io.RawIOBase):
    """A file that is read block by block. Each question opens it again, and finds them kept."""

    def __init__(self, path: RemotePath, size: int) -> None:
        self._path, self._size, self._position = path, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        place, start = divmod(self._position, _BLOCK)
        data = self._path.block(place)[start : start + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
