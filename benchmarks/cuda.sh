#!/usr/bin/env bash
# Runs the CUDA tests, and times two layers of two large models on the GPU. It needs no network and installs nothing:
# the Python must have the dependencies, pytest and hypothesis, but its torch may be as old as 2.11.
#   benchmarks/cuda.sh [FOLDER]
set -euo pipefail
cd "$(dirname "$0")/.."
work=${1:-$(mktemp -d)}
python=${PYTHON:-python3}

# trimtab asks for its own version, so it is installed, though only into the work folder.
"$python" -m pip install --quiet --no-deps --no-build-isolation --no-index --upgrade --target "$work/installed" .
export PYTHONPATH=$work/installed${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1

timeout 200 "$python" -m pytest --quiet -m '' -k cuda tests/{layerwise,quantize,pipeline,evaluate} || failed=1
timeout 330 "$python" benchmarks/large.py cost llama-3-8b qwen3-30b-a3b --device cuda --work "$work"
exit "${failed:-0}"
