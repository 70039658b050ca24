"""A tree of files: a folder, or an archive that is read where it lies."""

import os
import struct
import sys
import tarfile
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import PureWindowsPath

from tracemark.checkpoints.inflating import GZIP, RAW, Inflated
from tracemark.checkpoints.parsing import parsing
from tracemark.checkpoints.spans import Span, file_span, refuse_lfs_pointer
from tracemark.errors import ArtifactError
from tracemark.support.file_kinds import START_BYTES, FileKind, file_kind
from tracemark.support.limits import LARGEST_PICKLE, MOST_ITEMS, check_count

_TAR_MAGIC, _TAR_MAGIC_OFFSET = b"ustar", 257
_MOST_DEFLATION = 1032
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")


class Tree(ABC):
    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def files(self) -> list[str]:
        """Return the names of the files directly in the tree, sorted."""

    @abstractmethod
    def folders(self) -> list[str]: ...

    @abstractmethod
    def under(self, folder: str) -> "Tree":
        """Return the tree of one of the `folders`."""

    @abstractmethod
    def _find(self, parts: tuple[str, ...]) -> Span | None: ...

    def find(self, name: str) -> Span | None:
        """Return the file, if it exists. The name may come from the checkpoint, so it must not lead outside."""
        return self._find(_inner_path(name, self.name))

    def file(self, name: str, holding: str) -> Span:
        """Return a file that must exist. If it does not, the error calls its content `holding`."""
        if (span := self.find(name)) is None:
            raise ArtifactError(f"{self.name} lacks the file {name}, which holds {holding}")
        return refuse_lfs_pointer(span)


class Folder(Tree):
    """A folder on disk. Links are followed, since a Hugging Face cache is made of them."""

    def files(self) -> list[str]:
        return self._list(os.path.isfile)

    def folders(self) -> list[str]:
        return self._list(os.path.isdir)

    def under(self, folder: str) -> Tree:
        return Folder(os.path.join(self.name, folder))

    def _list(self, is_wanted: Callable[[str], bool]) -> list[str]:
        try:
            return sorted(name for name in os.listdir(self.name) if is_wanted(os.path.join(self.name, name)))
        except OSError as error:
            raise ArtifactError(f"cannot read {self.name}: {error.strerror}") from error

    def _find(self, parts: tuple[str, ...]) -> Span | None:
        path = os.path.join(self.name, *parts)
        return file_span(path) if os.path.isfile(path) else None


class Archive(Tree):
    """A tar or zip archive, or a folder inside one."""

    def __init__(self, name: str, members: Mapping[tuple[str, ...], Callable[[], Span]]) -> None:
        super().__init__(name)
        self._members = members
        self._folders: dict[str, dict[tuple[str, ...], Callable[[], Span]]] = {}
        for path, member in members.items():
            if len(path) > 1:
                self._folders.setdefault(path[0], {})[path[1:]] = member

    def files(self) -> list[str]:
        return sorted(path[0] for path in self._members if len(path) == 1)

    def folders(self) -> list[str]:
        return sorted(self._folders)

    def under(self, folder: str) -> Tree:
        return Archive(f"{self.name}/{folder}", self._folders[folder])

    def _find(self, parts: tuple[str, ...]) -> Span | None:
        return self._members[parts]() if parts in self._members else None


def _inner_path(name: str, tree: str) -> tuple[str, ...]:
    # Windows has every way out that POSIX has, and more.
    if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
        raise ArtifactError(f"{tree} names the file {name!r}, which is outside the checkpoint")
    return tuple(part for part in name.split("/") if part not in ("", "."))


def _is_gzip(span: Span) -> bool:
    return file_kind(span.read(0, START_BYTES)) is FileKind.GZIP


def is_tar(span: Span) -> bool:
    return _is_gzip(span) or span.read(_TAR_MAGIC_OFFSET, len(_TAR_MAGIC)) == _TAR_MAGIC


def tar_tree(span: Span) -> Tree:
    """List the files of a tar. Only the headers of a plain tar are read, and a gzip tar is decompressed once."""
    inflated = Inflated(span, GZIP) if _is_gzip(span) else None
    whole = Span(inflated, 0, sys.maxsize, span.name) if inflated else span
    members = {}
    with parsing(span.name, "a tar archive"), tarfile.open(fileobj=whole.stream(), mode="r:") as archive:
        for count, member in enumerate(archive, 1):
            check_count("files", count, MOST_ITEMS)
            path = _inner_path(member.name, span.name)
            if member.isreg() and not member.issparse():
                data = whole.part(member.offset_data, member.size, "/".join(path))
                members[path] = partial(Span, data.source, data.start, data.size, "/".join((span.name, *path)))
            elif not member.isdir():
                raise ArtifactError(f"{span.name} holds {member.name!r}, which is a link or a special file")
        # tarfile takes a damaged or absent header for the end of the archive.
        if whole.read(archive.offset, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise ArtifactError(f"{span.name} is damaged or cut short after {len(members)} files")
    if inflated:
        inflated.check_to_end()
    return Archive(span.name, members)


def zip_tree(span: Span) -> Tree:
    with parsing(span.name, "a torch.save archive"), zipfile.ZipFile(span.stream()) as archive:
        members = [one for one in archive.infolist() if not one.is_dir()]
    return Archive(span.name, {_inner_path(one.filename, span.name): partial(_unzip, span, one) for one in members})


def _unzip(archive: Span, member: zipfile.ZipInfo) -> Span:
    header = archive.part(member.header_offset, _ZIP_LOCAL_HEADER.size, member.filename)
    start = member.header_offset + header.size + sum(_ZIP_LOCAL_HEADER.unpack(header.read()))
    stored = archive.part(start, member.compress_size, member.filename)
    if member.file_size > stored.size * (_MOST_DEFLATION if member.compress_type else 1):
        raise ArtifactError(f"{archive.name} is damaged: {member.filename} cannot be as large as it is said to be")
    content = _content(archive, stored, member)
    # A changed byte of the structure could give a tensor another's data. torch can be told to leave the sum 0.
    is_checked = member.filename.endswith(".pkl") and member.CRC and content.size <= LARGEST_PICKLE
    if is_checked and zlib.crc32(content.read()) != member.CRC:
        raise ArtifactError(f"{content.name} is damaged: {member.filename} does not match its checksum")
    return replace(content, crc32=member.CRC) if member.CRC and "/data/" in member.filename else content


def _content(archive: Span, stored: Span, member: zipfile.ZipInfo) -> Span:
    if member.compress_type == zipfile.ZIP_STORED:
        return stored
    if member.compress_type == zipfile.ZIP_DEFLATED:
        return Span(Inflated(stored, RAW), 0, member.file_size, archive.name)
    raise ArtifactError(f"{archive.name} compresses {member.filename} in a way that torch.load cannot read either")
