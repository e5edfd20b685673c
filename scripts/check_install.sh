#!/usr/bin/env bash
# Install the committed project from a wheel and from a git URL, each time into a new environment
# outside the checkout, and run the first suite in a folder that has a `models` package of its own.
# Arguments go to `harness run`, such as `--set seeds=0` for a shorter check.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python$(cat "$repository/.python-version")}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$repository" clone
"$python" -m pip wheel --quiet --no-deps --wheel-dir wheels ./clone
rm -rf clone

for source in "$scratch"/wheels/*.whl "git+file://$repository"; do
    echo "== $source"
    rm -rf env project
    "$python" -m venv env
    env/bin/python -m pip install --quiet --no-compile --constraint "$repository/constraints.txt" "$source"
    mkdir -p project/models
    echo 'raise SystemExit("the harness imported a models package that is not its own")' >project/models/__init__.py
    (
        cd project
        export PATH=$scratch/env/bin:$PATH PYTHONPATH=$PWD
        harness --version
        harness init .
        harness run suites/ablation.yaml "$@"
        test -s reports/ablation/README.md
    )
done
echo "Both installations work."
