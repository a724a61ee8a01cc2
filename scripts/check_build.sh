#!/usr/bin/env bash
# Builds the CPU kernels for another processor or with another compiler, and runs them against the references.
#
#   scripts/check_build.sh native|aarch64 gcc|clang [pytest's arguments]
#
# Run it in an environment with `pip install ".[dev]"`. aarch64 needs Debian or Ubuntu with
# `apt-get install qemu-user g++-aarch64-linux-gnu`, and micromamba to download a Python for it.
# Everything stays under build/.
set -euo pipefail
cd "$(dirname "$0")/.."

case "${1:-} ${2:-}" in
  "native gcc") compiler=g++ ;;
  "aarch64 gcc") compiler=aarch64-linux-gnu-g++ ;;
  "native clang" | "aarch64 clang") compiler=clang++ ;;
  *) echo "usage: $0 native|aarch64 gcc|clang [pytest's arguments]" >&2; exit 2 ;;
esac
processor=$1
work=$PWD/build/$1-$2
guest=$PWD/build/aarch64-python
shift 2

need() {
  command -v "$1" >/dev/null || { echo "error: $1 is not on PATH; run: $2" >&2; exit 1; }
}

fetch_python() {
  need micromamba "see https://mamba.readthedocs.io"
  micromamba create --yes --quiet --prefix "$guest/root" --channel conda-forge --platform linux-aarch64 \
    "python=$(cat .python-version)" libstdcxx

  # Python takes this script for its own program, so the processes that it starts are emulated too.
  cat >"$guest/python" <<'END'
#!/bin/sh
root=$(dirname "$0")/root
PYTHONHOME=$root exec qemu-aarch64 -L /usr/aarch64-linux-gnu -E "LD_LIBRARY_PATH=$root/lib" -0 "$0" "$root/bin/python3" "$@"
END
  chmod +x "$guest/python"
}

need "$compiler" "apt-get install clang g++-aarch64-linux-gnu"
need uv "pip install uv"
options=(-G Ninja -DCMAKE_BUILD_TYPE=Release -DMINIDNN_CUDA=OFF "-DCMAKE_CXX_COMPILER=$compiler")
uv pip install --quiet --target "$work/tools" pybind11
options+=("-Dpybind11_DIR=$work/tools/pybind11/share/cmake/pybind11")

if [[ $processor == aarch64 ]]; then
  need qemu-aarch64 "apt-get install qemu-user"
  [[ -x $guest/python ]] || fetch_python
  python=$guest/python
  version=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')
  uv pip install --quiet --target "$guest/libraries" --python-version "$version" --only-binary :all: \
    --python-platform aarch64-manylinux_2_28 --requirements pyproject.toml pytest hypothesis
  options+=(-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER_TARGET=aarch64-linux-gnu)
  options+=("-DPython_INCLUDE_DIR=$guest/root/include/python$version")
  export PYTHONPATH=$work/site:$guest/libraries
  selection="baseline and not threads and not mid_sized and not 66000 and not crashes" # Emulation is slow.
else
  python=$(command -v python3)
  export PYTHONPATH=$work/site
  selection="not emulator and not gpu and not threads"
fi

cmake -S . -B "$work/build" --log-level=WARNING "${options[@]}" "-DPython_EXECUTABLE=$python"
cmake --build "$work/build"
rm -rf "$work/site"
mkdir -p "$work/site"
git ls-files -z python/minidnn | xargs -0 tar --create | tar --extract --strip-components=1 --directory "$work/site"
cmake --install "$work/build" --prefix "$work/site" >/dev/null

"$python" -c 'from minidnn.engine import devices; print(devices.cpu().library, devices.cpu().open().description)'
"$python" -m pytest -q -o "testpaths=tests/kernels tests/core/test_networks.py" -k "$selection" "$@"
