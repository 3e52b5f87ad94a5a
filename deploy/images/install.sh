#!/usr/bin/env bash
# The step that every image shares: install.sh PYTHON RAY [pip's arguments]. It runs in a copy of the repository.
set -euo pipefail
python=$1 ray=$2
shift 2

found=$(python3 -c 'import sys; print("%d.%d" % sys.version_info[:2])')
if [[ $found != "$python" ]]; then
    echo "The base image has Python $found, not $python. Give another BASE, or --build-arg PYTHON=$found." >&2
    exit 1
fi

# pip stops with a conflict rather than replace the torch that is there, or anything that came with it.
python3 -m pip list --format=freeze | { grep -iE '^(torch|triton|xmlir|nvidia)' || true; } > /tmp/keep.txt
python3 -m pip install --no-cache-dir -c /tmp/keep.txt "ray[serve]==$ray" "$@"

# Without this file, Ray asks the cloud metadata addresses whose machine it is on.
echo 'provider: {type: local}' > ~/ray_bootstrap_config.yaml
