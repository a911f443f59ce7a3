"""Rules for the relative paths inside a checkpoint, where a final `/` marks a folder."""

import fnmatch
import posixpath
from collections.abc import Iterable, Mapping, Sequence

EVERYTHING = "**/*"


def normalize_prefix(prefix: str | None) -> str:
    """A bucket prefix with no empty or `.` parts, and no `/` at either end."""
    if prefix is None:
        return ""
    if not isinstance(prefix, str):
        raise TypeError(f"a storage prefix must be a string, not {type(prefix).__name__}")
    parts = [part for part in prefix.split("/") if part not in ("", ".")]
    if ".." in parts:
        raise ValueError(f"The storage prefix {prefix!r} must not contain '..'. Spell out the whole prefix.")
    return "/".join(parts)


def parents_of(paths: Iterable[str]) -> set[str]:
    """Every folder that holds one of `paths`, at any depth."""
    parents: set[str] = set()
    for path in paths:
        parent = path.removesuffix("/")
        while (parent := parent.rpartition("/")[0]) and f"{parent}/" not in parents:
            parents.add(f"{parent}/")
    return parents


def check_globs(globs: object) -> list[str]:
    """Return `globs` as a list if each one names something inside a checkpoint."""
    if isinstance(globs, str | bytes) or not isinstance(globs, Sequence):
        raise TypeError(f"globs must be a list of strings, such as ['*.pt'], not {type(globs).__name__}")
    for glob in globs:
        if not isinstance(glob, str):
            raise TypeError(f"each glob must be a string, not {glob!r}")
        if glob.startswith("/") or ".." in glob.split("/") or "\0" in glob:
            raise ValueError(
                f"The glob {glob!r} leaves the checkpoint. Give one relative to it, without '..'."
            )
        if not glob.strip() or posixpath.normpath(glob) == ".":
            raise ValueError(f"The glob {glob!r} names nothing. To delete every file, give {EVERYTHING!r}.")
    return [*globs]


def survivors(files: Mapping[str, int], globs: Sequence[str]) -> dict[str, int]:
    """The paths and sizes left after deleting what `globs` match, with the folders that held them.

    Globs work as in `glob.glob(recursive=True)`, so wildcards pass over hidden names. A matched folder
    goes with all that it holds, and `**/*` takes everything.
    """
    if EVERYTHING in check_globs(globs):
        return {}
    patterns = [(posixpath.normpath(glob).split("/"), glob.endswith(("/", "/."))) for glob in globs]
    paths = {**dict.fromkeys(parents_of(files), 0), **files}
    return {path: paths[path] for path in sorted(paths) if not _is_deleted(path, patterns)}


def _is_deleted(path: str, patterns: Iterable[tuple[list[str], bool]]) -> bool:
    names = path.removesuffix("/").split("/")
    folder_depth = path.count("/")
    for parts, folders_only in patterns:
        # How many of the path's names the parts so far can have matched.
        depths = {0}
        for part in parts:
            depths = {after for depth in depths for after in _step(part, names, depth, folder_depth)}
        if any(depth <= folder_depth or not folders_only for depth in depths):
            return True
    return False


def _step(part: str, names: Sequence[str], depth: int, folder_depth: int) -> Iterable[int]:
    if part == "**":
        while depth <= folder_depth:
            yield depth
            if depth == len(names) or names[depth].startswith("."):
                return
            depth += 1
    elif depth < len(names):
        hidden = names[depth].startswith(".") and not part.startswith(".")
        if not hidden and fnmatch.fnmatchcase(names[depth], part):
            yield depth + 1
