#!/bin/bash
# Check the web page's types and lint, and that the build in the package is the build of its source. Needs npm.
set -euo pipefail
cd "$(dirname "$0")/.."

built=determined_lite/_internal/ui/static
before=$(mktemp -d)
trap 'rm -rf "$before"' EXIT
cp -r "$built/." "$before"
make --silent ui
if ! diff --brief --recursive "$before" "$built"; then
    echo "ui: $built was out of date. Commit it as \`make ui\` has now built it." >&2
    exit 1
fi
