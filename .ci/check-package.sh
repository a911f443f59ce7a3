#!/bin/bash
# Install the package outside the checkout, as users do, and use it.
#   - A built wheel and a git URL each run the demo's script, and show its run in a browser.
#   - On Python 3.10 and 3.13, the base install works without torch: on 3.10 with the oldest dependencies
#     that we allow, on 3.13 with the newest.
# Run it after `make test`, whose environment lends torch to the first two.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export DET_LITE_STORAGE=$work/storage OMP_NUM_THREADS=1 PIP_DISABLE_PIP_VERSION_CHECK=1

tested=$project/.tox/test/bin/python
"$tested" -m pip wheel --quiet --no-deps --wheel-dir wheels "$project"
wheel=$(echo "$work"/wheels/*.whl)

runs_the_demo() {
    "$tested" -m venv "$1"
    # As a plain folder on the path, that environment's editable install of the checkout stays off.
    "$tested" -c 'import site; print(site.getsitepackages()[0])' \
        >"$("$1/bin/python" -c 'import site; print(site.getsitepackages()[0])')/dependencies.pth"
    "$1/bin/pip" install --quiet --no-deps --ignore-installed "$2"
    "$1/bin/python" -c "import determined_lite as d; assert d.__file__.startswith('$work/$1/'), d.__file__"
    cp "$project/examples/char_transformer.py" .
    "$1/bin/det-lite" run --run "$1" -- "$1/bin/python" char_transformer.py --steps 20
    "$1/bin/det-lite" checkpoints "$1"
    (cd "$project" && "$tested" -m tests.release.installed_page "$work/$1/bin/det-lite" "$1")
    echo "package: the install $1 runs the demo's script, and its web page shows the run"
}

works_without_torch() {
    micromamba create --quiet --yes --prefix "$work/python$1" --override-channels --channel conda-forge "python=$1" pip
    "python$1/bin/python" -m pip install --quiet --no-compile --root-user-action ignore "$wheel" "${@:2}"
    "python$1/bin/python" "$project/tests/release/base_install.py"
    echo "package: the base install works on Python $1"
}

"$tested" - >oldest.txt <<'END'
from importlib.metadata import requires

print("\n".join(line.replace(">=", "==") for line in requires("determined-lite") if "extra ==" not in line))
END
works_without_torch 3.10 --constraint oldest.txt &
oldest=$!
works_without_torch 3.13 &
newest=$!
runs_the_demo from-wheel "$wheel"
runs_the_demo from-git "git+file://$project"
wait "$oldest"
wait "$newest"
