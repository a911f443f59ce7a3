#!/bin/bash
# Install a Kubernetes control plane and kubectl under .services/, where the tests look for them.
# Needs micromamba; what is already there is kept.
set -euo pipefail

prefix="$(cd "$(dirname "$0")/.." && pwd)/.services/kubernetes"

for program in etcd kube-apiserver kubectl; do
    [ -x "$prefix/bin/$program" ] && continue
    rm -rf "$prefix"
    exec micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
        etcd kubernetes-server=1.34 kubernetes-client=1.34
done
