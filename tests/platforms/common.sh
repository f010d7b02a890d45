# Shared by the scripts that run the tests on another system. They set `site`, `usual`, and `python` to a command.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
home=${PLATFORMS:-$PWD/.platforms}

need() { # PROGRAM WHERE_FROM
  command -v "$1" >/dev/null || { echo "$1 is missing: install $2" >&2; exit 1; }
}

# pip reads markers for the host, so the caller names the packages that only the other system needs.
install_dependencies() { # PIP_ARGUMENT...
  cmp -s setup.cfg "$site/setup.cfg" && return
  rm -rf "$site"
  "${PYTHON:-python3}" -m pip install --quiet --target "$site" --python-version 3.11 --only-binary :all: \
    --requirement <(sed -n '/^install_requires/,/^$/s/^ \+\([^;]*\).*/\1/p' setup.cfg) pytest hypothesis filelock "$@"
  cp setup.cfg "$site"
}

run_tests() { # PYTEST_ARGUMENT...; without any, the caller's `usual` tests
  (($#)) || set -- "${usual[@]}"
  "$python" -m pytest -p no:cacheprovider "$@"
}
