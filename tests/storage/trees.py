"""Folders as dicts from relative path to bytes. A folder's path ends in `/`, and its value is None."""


def write_tree(root, tree):
    root.mkdir(parents=True, exist_ok=True)
    for path, data in tree.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        if data is None:
            (root / path).mkdir(exist_ok=True)
        else:
            (root / path).write_bytes(data)
    return root


def read_tree(root):
    return {
        path.relative_to(root).as_posix() + "/" * path.is_dir(): None if path.is_dir() else path.read_bytes()
        for path in root.rglob("*")
    }


TREE = {
    "weights.pt": b"weights",
    "nothing": b"",
    ".hidden": b"h",
    "empty/": None,
    "sub/": None,
    "sub/a b.txt": b"text",
    "sub/deep/": None,
    "sub/deep/state.pt": b"state",
}
