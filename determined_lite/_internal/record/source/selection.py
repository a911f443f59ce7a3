"""Which of the user's files count as an attempt's source, and what they are called in it."""

import contextlib
import itertools
import json
import os
import pathlib
import re
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from determined_lite._internal.record.runs import identity, outputs
from determined_lite._internal.util import hydra_job, source_secrets
from determined_lite._internal.util.secret_rules import is_secret_name
from determined_lite.constants import RECORD_ROOT

LARGEST_FILE = 512 << 10
EXTERNAL = "_external"  # the folder for files from outside the project

_CODE = (".py", ".pyx", ".sh", ".sbatch", ".slurm", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp")
_OTHER_NAMES = re.compile(r"requirements.*\.txt|Dockerfile|Makefile")
_CONFIG_FOLDERS = ("conf", "config", "configs")
_DATA_FOLDERS = ("data", "dataset", "datasets")  # These may also hold the code that reads the data.
_OUTPUT_FOLDERS = frozenset(
    [
        "__pycache__",
        "build",
        "lightning_logs",
        "logs",
        "mlruns",
        "multirun",
        "node_modules",
        "output",
        "outputs",
        "results",
        "runs",
        "site-packages",
        "wandb",
    ]
)
_KEY_FILE = re.compile(
    r"(^|[^a-z])(env|keys?|tokens|kaggle|auth|service.?account)(\.[a-z]+)*$", re.IGNORECASE
)
_SECRETS_MODULE = re.compile(r"(^|_)(secrets?|credentials?|passwords?|api_?keys?)$", re.IGNORECASE)
_MOST_NAMES = 5000  # A search for files looks at no more names than this.
_LONGEST_LIST = 64  # A config file with a longer list is data.
_MOST_SETTINGS = 1000

Git = Callable[..., list[str] | None]  # runs git in a folder, and returns its lines


class LeftOut(Exception):
    """Says why a file is not stored."""


class Project(NamedTuple):
    """What the process was started with. Make it early, since a script may change its folder or arguments."""

    script: pathlib.Path
    folder: pathlib.Path  # the working folder
    configs: list[pathlib.Path]  # the files that arguments name, and Hydra's config folders
    root: pathlib.Path  # Stored paths are relative to this.

    @classmethod
    def current(cls) -> "Project | None":
        """None where there is no script, as in a notebook."""
        if (path := identity.trial_class_file() or identity.current_script()) is None:
            return None
        script, folder = _absolute(path), _absolute(hydra_job.original_folder())
        named = [*identity.config_arguments(sys.argv[1:]), *hydra_job.config_folders()]
        root = folder if script.is_relative_to(folder) and not _is_shared(folder) else script.parent
        while (root / "__init__.py").exists() and root != root.parent:
            root = root.parent
        return cls(script, folder, [_absolute(folder / it) for it in named], _repository(root) or root)

    def used_files(self) -> list[pathlib.Path]:
        """The script, the config files that its arguments name, and the user's modules that it imported."""
        written = {_absolute(self.folder / path) for path in list(outputs.written)}
        configs = [path for path in self.configs if path not in written and os.path.isfile(path)]
        modules = sorted(map(_absolute, identity.project_modules()), key=self._is_external)
        return [self.script, *configs, *filter(os.path.isfile, modules)]

    def nearby_files(self, git: Git) -> list[pathlib.Path]:
        """The files that the script may yet import or open: those beside it, and in config folders."""
        homes = [home for home in dict.fromkeys([self.root, self.folder]) if not _is_shared(home)]
        homes = [home for home in homes if not self._is_external(home)]
        folders = [*self.configs, *(home / name for home in homes for name in _CONFIG_FOLDERS)]
        found: list[pathlib.Path] = []
        for folder in dict.fromkeys(filter(os.path.isdir, [*folders, self.script.parent, *homes])):
            if not _is_shared(folder):
                is_deep = folder not in homes or folder == self.script.parent
                found += [
                    folder / path for path in _files_in(folder, git, is_deep) if _is_wanted(folder, path)
                ]
        written = {_absolute(self.folder / path) for path in list(outputs.written)}
        return [path for path in found if path not in written and not path.is_symlink()]

    def name_of(self, path: pathlib.Path) -> str:
        if not self._is_external(path):
            return path.relative_to(self.root).as_posix()
        homes = [home for home in map(_absolute, list(sys.path)) if path.is_relative_to(home)]
        home = max(homes, key=lambda it: len(it.parts), default=path.parent.parent)
        return f"{EXTERNAL}/{path.relative_to(home).as_posix()}"

    def _is_external(self, path: pathlib.Path) -> bool:
        return not path.is_relative_to(self.root)


def read_source(path: pathlib.Path, script: pathlib.Path) -> str:
    """A file's text, with any bytes that are not UTF-8 escaped. Raises `LeftOut`."""
    if _is_named_like_secrets(path):
        raise LeftOut("its name suggests secrets")
    try:
        if not path.is_file():
            raise LeftOut("it is not a file")
        # All who share the storage can read the source.
        if script.stat().st_mode & stat.S_IRGRP and not path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH):
            raise LeftOut("only its owner may read it")
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise LeftOut(f"it could not be read ({error.strerror})") from None
    if len(content) > LARGEST_FILE:
        raise LeftOut(f"it is larger than {LARGEST_FILE >> 10} KiB")
    text = content.decode(errors="surrogateescape")
    if source_secrets.holds_private_key(text):
        raise LeftOut("it holds a private key")
    if "\0" in text or _is_data(path, text):
        raise LeftOut("it looks like data")
    return text


def _is_named_like_secrets(path: pathlib.Path) -> bool:
    if path.suffix in _CODE:
        return bool(_SECRETS_MODULE.search(path.stem))
    return bool(is_secret_name(path.stem) or _KEY_FILE.search(path.stem) or path.name.startswith("."))


def _is_data(path: pathlib.Path, text: str) -> bool:
    if path.suffix in (".yaml", ".yml"):
        return text.count("\n") > 2 * _MOST_SETTINGS or text.count("\n- ") > _LONGEST_LIST
    if path.suffix != ".json":
        return False
    try:
        content = json.loads(text)
        return not isinstance(content, dict) or _weight(content) > _MOST_SETTINGS
    except (ValueError, RecursionError):  # It may be a file of JSON lines.
        return True


def _weight(value: Any) -> int:
    if isinstance(value, list) and len(value) > _LONGEST_LIST:
        return _MOST_SETTINGS + 1
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + sum(map(_weight, items)) + (len(value) // 20 if isinstance(value, str) else 0)


def _is_wanted(folder: pathlib.Path, relative: str) -> bool:
    *parents, name = relative.split("/")
    if name.startswith(".") or any(it.startswith(".") or it in _OUTPUT_FOLDERS for it in parents):
        return False
    if name.endswith(_CODE) or _OTHER_NAMES.fullmatch(name):
        return True
    if any(it in _CONFIG_FOLDERS for it in (folder.name, *parents)):
        return outputs.is_data_file(name)
    # Most JSON files are data or results.
    is_config = not name.endswith(".json") or (not parents and re.search("config|params|settings", name))
    return bool(outputs.is_data_file(name) and is_config and not set(parents).intersection(_DATA_FOLDERS))


def _files_in(folder: pathlib.Path, git: Git, is_deep: bool) -> list[str]:
    """Relative paths, the shallowest first. What git ignores is left out, since it is often private."""
    paths = list(itertools.islice(_walk(folder, is_deep), _MOST_NAMES))
    paths = [path for path in paths if not path.endswith("/")]
    if not paths or _repository(folder) is None:
        return paths
    arguments = ["ls-files", "--others", "--ignored", "--exclude-standard", "--directory"]
    if (ignored := git(folder, "-c", "core.quotePath=false", *arguments)) is None:
        return [path for path in paths if path.endswith(_CODE)]
    folders, files = tuple(it.removeprefix("./") for it in ignored if it.endswith("/")), set(ignored)
    return [path for path in paths if path not in files and not path.startswith(folders)]


def _walk(folder: pathlib.Path, is_deep: bool) -> Iterator[str]:
    waiting = [""]
    for base in waiting:
        with contextlib.suppress(OSError), os.scandir(folder / base) as scan:
            entries = sorted(itertools.islice(scan, _MOST_NAMES // 5), key=lambda entry: entry.name)
            if base and any(it.name in (".git", "pyvenv.cfg", "conda-meta", RECORD_ROOT) for it in entries):
                continue  # It is another project, an environment or a storage.
            for entry in entries:
                is_folder = entry.is_dir(follow_symlinks=False)
                yield base + entry.name + "/" * is_folder
                if is_folder and is_deep and entry.name[0] != "." and entry.name not in _OUTPUT_FOLDERS:
                    waiting.append(f"{base}{entry.name}/")


def _repository(folder: pathlib.Path) -> pathlib.Path | None:
    places = (it for it in (folder, *folder.parents) if not _is_shared(it))
    return next((place for place in places if os.path.exists(place / ".git")), None)


def _is_shared(folder: pathlib.Path) -> bool:
    """Whether a folder holds much besides one project."""
    places = (os.path.expanduser("~"), "/tmp", tempfile.tempdir or "/")
    return any(_absolute(place).is_relative_to(folder) for place in places)


def _absolute(path: str | os.PathLike[str]) -> pathlib.Path:
    return pathlib.Path(os.path.abspath(path))
