#!/bin/bash
# Install Debian's Chromium for the tests of the web page, unless there is one. Needs root.
set -euo pipefail

command -v chromium >/dev/null && exit
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends chromium >/dev/null
