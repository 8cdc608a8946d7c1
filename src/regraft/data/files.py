"""Finds the files that a data source stands for, and records why any other file there is not read."""

import glob
import mimetypes
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import xxhash

from regraft.core.errors import InputError, explaining_os_errors
from regraft.core.formatting import counted, few
from regraft.core.settings import COMPRESSIONS, DATA_SUFFIXES, RECORD_SUFFIXES
from regraft.core.storage import read_json
from regraft.data.settings import DataSource
from regraft.data.streams import kind_of

CONFIG_NAME = "regraft.yaml"
_SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "eval"),
}
_SAVED_DATA_SETS = ("dataset_dict.json", "dataset_info.json", "dataset_infos.json", "state.json")
# What to do with a file of a kind that regraft does not read: by its suffix, or else by its media type.
_ADVICE = {
    ".doc .docm .rtf .pages .wpd": "Save it as .docx",
    ".xls .xlsm .xlsb .numbers": "Save it as .xlsx",
    ".ppt .pps .ppsx .pptm .key": "Save it as .pptx",
    ".mobi .azw .azw3 .fb2": "Convert it to .epub",
    ".ps .xps .djvu .dvi .eml .msg .mht .mhtml": "Print or convert it to .pdf",
    ".tex .adoc .asciidoc .org .xml": "Convert it to .html, or end its name with .txt to train on its source",
    ".zip .tar .tgz .7z .rar": "Unpack it",
    ".svg .ico .gif .woff .woff2 .ttf .otf .eot .exe .dll .so .bin .pyc .inv": "It holds no text to train on",
    "image": "If it is a picture of text, make a PDF of it with `ocrmypdf --image-dpi 300 PICTURE OUT.pdf`",
    "audio video": "To train on what is said in it, save a transcript as .txt",
}


class Share(NamedTuple):
    """How many words of a converted file were kept, and how many of each kind of furniture were dropped."""

    kept: int
    dropped: dict[str, int]

    def __str__(self) -> str:
        if not (total := sum(self.dropped.values())):
            return f"kept all {counted(self.kept, 'word')}"
        kinds = ", ".join(f"{kind} ({count:,})" for kind, count in self.dropped.items())
        return (
            f"kept {self.kept:,} of {self.kept + total:,} words, {self.kept / (self.kept + total):.0%}; dropped {kinds}"
        )


@dataclass
class Ledger:
    """Records which of a source's files were read, and why the others were not."""

    read: list[str] = field(default_factory=list)
    # Files that may have been meant as data, each with the cause.
    skipped: dict[str, str] = field(default_factory=dict)
    passed_over: dict[str, str] = field(default_factory=dict)  # Files that surely are not data, each with the cause.
    notes: list[str] = field(default_factory=list)
    shares: dict[str, Share] = field(default_factory=dict)  # For each file that was converted.


def files_of(source: DataSource, ledger: Ledger | None = None) -> list[Path]:
    """Returns a source's files, and notes the unread ones in `ledger`. A hub data set has no files."""
    path, ledger = Path(source.path), ledger or Ledger()
    if not path.is_absolute():
        return []
    if path.is_file():
        if kind_of(path) and (cause := _why_unknown(path)):
            raise InputError(f"{path}: {cause}.")
        return [path]
    if path.is_dir():
        files = _in_split(sorted(_known(_walk(path, ledger), ledger)), path, source.split, ledger)
    else:
        matches = (match for match in paths_matching(path) if match.is_file())
        files = sorted(_known(matches, ledger, or_nameless=True))
        if len(splits := {_split_of(Path(match.name), "train") for match in files} - {None}) > 1:
            ledger.notes.append(f"{path}: matches files of {len(splits)} splits, and all are read. Narrow the glob.")
    if not files:
        raise nothing_to_read(path, ledger)
    return files


def paths_matching(pattern: Path) -> Iterator[Path]:
    """Returns the paths that match an absolute glob.

    The leading folders that exist are taken literally. A relative glob has been joined to the config's folder, whose
    name, such as `exp[1]`, must not be read as a pattern.
    """
    folder = next(parent for parent in pattern.parents if os.path.isdir(parent))
    return (folder / name for name in glob.iglob(str(pattern.relative_to(folder)), root_dir=folder, recursive=True))


def content_of_file(path: Path) -> str:
    """Returns a hash of all of a file's bytes."""
    hashed = xxhash.xxh3_128()
    with explaining_os_errors(path), path.open("rb") as file:
        for piece in iter(partial(file.read, 1 << 20), b""):
            hashed.update(piece)
    return hashed.hexdigest()


def nothing_to_read(path: object, ledger: Ledger) -> InputError:
    """Returns the error for a source that has no readable file."""
    if causes := [f"{name}: {cause}" for name, cause in (ledger.skipped | ledger.passed_over).items()]:
        return InputError(f"{path}: has no file that can be read ({few(causes, 5)}).")
    return InputError(f"{path}: no data file is there. Check the path; it is relative to the config file.")


def _walk(folder: Path, ledger: Ledger) -> Iterator[Path]:
    names = sorted(os.listdir(folder))
    is_saved = "dataset_dict.json" in names or {"state.json", "dataset_info.json"} <= {*names}
    listed = read_json(folder / "state.json").get("_data_files") if is_saved and "state.json" in names else None
    for path in (folder / name for name in names):
        is_cached = listed and path.suffix == ".arrow" and {"filename": path.name} not in listed
        if path.name.startswith((".", "~$")):
            ledger.passed_over[str(path)] = "is hidden"
        elif path.name == CONFIG_NAME:
            ledger.passed_over[str(path)] = "is a config"
        elif (is_saved and path.name in _SAVED_DATA_SETS) or is_cached:
            ledger.passed_over[str(path)] = "is the bookkeeping of a saved data set"
        elif not os.access(path, os.R_OK):
            ledger.skipped[str(path)] = "cannot be opened: it is a broken link, or its permissions forbid it"
        elif path.is_dir() and path.is_symlink():
            ledger.skipped[str(path)] = "is a link to a folder. Name it as a source of its own"
        elif (path / ".regraft").is_dir():
            ledger.passed_over[str(path)] = "is a run's folder"
        elif path.is_dir():
            yield from _walk(path, ledger)
        elif not path.is_file():
            ledger.skipped[str(path)] = "is no regular file"
        elif path.stem.lower() == "readme" and path.suffix.lower() in DATA_SUFFIXES:
            ledger.skipped[str(path)] = "is taken to describe the folder. To train on it, name it as a source"
        else:
            yield path


def _known(paths: Iterator[Path], ledger: Ledger, *, or_nameless: bool = False) -> Iterator[Path]:
    """Yields the files of a kind that regraft reads.

    Shards are often named like `00001.gz`, so a file whose name shows only its compression is taken for JSONL.
    """
    for path in paths:
        may_be_jsonl = not kind_of(path) and (or_nameless or path.suffix.lower() in COMPRESSIONS)
        if may_be_jsonl or not (cause := _why_unknown(path)):
            yield path
        else:
            ledger.skipped[str(path)] = cause


def _why_unknown(path: Path) -> str | None:
    if (kind := kind_of(path)) in DATA_SUFFIXES and kind not in COMPRESSIONS:
        return None
    media = (mimetypes.guess_type(f"file{kind}")[0] or "").partition("/")[0]
    advice = next((text for kinds, text in _ADVICE.items() if {kind, media} & {*kinds.split()}), None)
    what = f"regraft does not read {kind} files" if kind else "its name does not say what kind of file it is"
    return f"{what}. {advice or 'If it is text, end its name with .txt'}"


def _in_split(files: list[Path], folder: Path, wanted: str, ledger: Ledger) -> list[Path]:
    """Returns the files of the split `wanted`. A file of no split belongs to `train`.

    Among documents, a folder named `test` or `dev` counts as a split only if there is a `train` split too, or if it is
    the split that is wanted.
    """
    name = next((split for split, words in _SPLITS.items() if wanted in words), wanted)
    splits = {path: _split_of(path.relative_to(folder), name) for path in files}
    if "train" not in splits.values():
        splits = {
            path: split if kind_of(path) in RECORD_SUFFIXES or split == name else None for path, split in splits.items()
        }
    chosen = [path for path in files if (splits[path] or "train") == name]
    found = sorted({*filter(None, splits.values())})
    if not chosen and (len(found) > 1 or (found and name != "train")):
        raise InputError(
            f"{folder}: has no files of the split {wanted}, only of {few(found)}. Set the source's `split`."
        )
    if not chosen and name != "train" and files:
        ledger.notes.append(f"{folder}: no file is named after a split, so all files are read as the split {wanted}.")
    for path in sorted({*files} - {*chosen}) if chosen else ():
        ledger.passed_over[str(path)] = f"is of the split {splits[path] or 'train'}, and `split` is {wanted}"
    return chosen or files


def _split_of(relative: Path, wanted: str) -> str | None:
    """Returns the split that a path names, by a folder's whole name or by a word in the file's name.

    `test.txt` is of the test split, but `test-plan.pdf` is not.
    """
    parts = [part.lower() for part in relative.parts[:-1]] + relative.name.lower().split(".")[:-1]
    for split, words in ({wanted: (wanted.lower(),)} | _SPLITS).items():
        word = rf"(?<![a-z])({'|'.join(map(re.escape, words))})(?![a-z])"
        if {*words} & {*parts} or (kind_of(relative) in RECORD_SUFFIXES and re.search(word, relative.name.lower())):
            return split
    return None
