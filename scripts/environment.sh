# Sourced by the other scripts. Leaves them in the checkout's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# environment NAME [PIP_ARGUMENTS...]: installs into .venvs/NAME, which it creates if need be, and sets $bin.
environment() {
    bin=$PWD/.venvs/$1/bin
    if [ ! -x "$bin/pip" ]; then
        local python
        for python in "${PYTHON:-python3}" python3.13 python3.12 python3.11 ""; do
            [ -n "$python" ] || { echo "Python 3.11 or newer is needed; set PYTHON to one." >&2; exit 1; }
            "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
        done
        "$python" -m venv --clear ".venvs/$1"
    fi
    shift
    [ $# -gt 0 ] || return 0
    echo "== installing $*" >&2
    "$bin/pip" install --quiet --disable-pip-version-check --no-warn-conflicts "$@" >&2
}

# build_wheel KIND: builds the checkout with the pip in $bin, leaving one wheel in .venvs/wheel-KIND.
build_wheel() {
    echo "== building the $1 wheel" >&2
    rm -rf ".venvs/wheel-$1"
    "$bin/pip" wheel --quiet --disable-pip-version-check --no-deps --wheel-dir ".venvs/wheel-$1" . >&2
}

# install_wheel NAME KIND EXTRAS [PIP_ARGUMENTS...]: as `environment`, with the wheel that build_wheel left.
install_wheel() {
    local wheels=(".venvs/wheel-$2"/*.whl)
    # Unforced, pip would keep an older build of the same version.
    environment "$1" --force-reinstall --no-deps "${wheels[0]}"
    environment "$1" "${wheels[0]}[$3]" "${@:4}"
}

# program NAME: puts Debian's package of that name on the PATH, or says how to.
program() {
    command -v "$1" >/dev/null && return
    if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
        echo "these tests need $1 on the PATH, as from: sudo apt-get install $1" >&2
        exit 1
    fi
    echo "== installing $1" >&2
    local install=(env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$1")
    "${install[@]}" >/dev/null || { apt-get update -qq && "${install[@]}" >/dev/null; }
}

# Unpacks the released wheels whose readers the tests load. Installing them would bring in their GPU stacks.
trainer_sources() {
    export STREAMPACK_TRAINER_SOURCES=$PWD/.venvs/trainer-sources
    local wheels releases=(nemo-toolkit==2.7.3 megatron-core==0.21.0 megatron-bridge==0.8.0
        axolotl==0.21.0 addict==2.4.0 llamafactory==0.9.5 torchtitan==0.4.0)
    [ "$(cat "$STREAMPACK_TRAINER_SOURCES/releases" 2>/dev/null)" = "${releases[*]}" ] && return
    wheels=$(mktemp -d "$PWD/.venvs/wheels.XXXXXX")
    "$bin/pip" download --quiet --disable-pip-version-check --no-deps --only-binary :all: --python-version 3.12 \
        --platform manylinux_2_28_x86_64 --dest "$wheels" "${releases[@]}"
    for wheel in "$wheels"/*.whl; do "$bin/python" -m zipfile -e "$wheel" "$wheels/sources"; done
    echo "${releases[*]}" >"$wheels/sources/releases"
    rm -rf "$STREAMPACK_TRAINER_SOURCES"
    mv "$wheels/sources" "$STREAMPACK_TRAINER_SOURCES"
    rm -r "$wheels"
}
