#!/bin/bash
# Install MinIO and Azurite under .services/, where the tests look for them.
# With --benchmarks, add s5cmd. Needs micromamba and npm; what is already there is kept.
set -euo pipefail

services="$(cd "$(dirname "$0")/.." && pwd)/.services"
mkdir -p "$services/bin"

present() { [ -x "$services/bin/$1" ] || command -v "$1" >/dev/null; }

from_conda_forge() {
    present "$1" && return
    rm -rf "${services:?}/$1"
    micromamba create --quiet --yes --prefix "$services/$1" --override-channels --channel conda-forge "$2"
    ln -sf "../$1/bin/$1" "$services/bin/$1"
}

azurite() {
    present azurite-blob && return
    npm install --prefix "$services/azurite" --no-audit --no-fund --no-update-notifier --loglevel error azurite@3.35.0
    ln -sf ../azurite/node_modules/.bin/azurite-blob "$services/bin/azurite-blob"
}

azurite &
installing_azurite=$!
from_conda_forge minio minio-server
if [ "${1:-}" = --benchmarks ]; then
    from_conda_forge s5cmd s5cmd
fi
wait "$installing_azurite"
