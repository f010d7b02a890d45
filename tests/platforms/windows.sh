#!/usr/bin/env bash
# Runs tests on Windows's Python under Wine. The first run downloads that Python and the dependencies.
source "$(dirname "$0")/common.sh"
need wine "Debian's wine and wine64"
need micromamba "micromamba, which fetches Python from conda-forge"
root=$home/windows site=$home/windows/site python=windows_python
usual=(tests/{platforms,finddb,promises/test_stored_data.py}
  tests/miopen_py/{execution,registry,selection,cli/test_commands.py,dbtools/test_reconcile.py}
  tests/miopen_py/{diagnosis/test_reports.py,workloads/test_tables.py})
mkdir -p "$root"

# NumPy aborts on Wine's own C runtime, and Python 3.12 on Wine 8.
export WINEPREFIX=$root/prefix WINEDEBUG=-all WINEDLLOVERRIDES='mscoree=;mshtml=;winedbg.exe=d;ucrtbase=n'
[[ -e $root/python/python.exe ]] ||
  micromamba create --quiet --yes --prefix "$root/python" --platform win-64 --channel conda-forge python=3.11
[[ -e $WINEPREFIX/system.reg ]] || WINEDLLOVERRIDES='mscoree=;mshtml=' wine winecfg -v win10
install_dependencies --platform win_amd64 colorama
[[ -e $root/torch ]] ||
  "${PYTHON:-python3}" -m pip install --quiet --target "$root/torch" --platform win_amd64 --python-version 3.11 \
    --only-binary :all: --no-deps "${TORCH:-torch}" fsspec jinja2 markupsafe mpmath networkx setuptools sympy
export KMP_AFFINITY=disabled # PyTorch's OpenMP would ask for a function that Wine lacks

windows_python() {
  # Python cannot open a file that Wine has inherited as a standard stream, but it can a pipe.
  : | WINEPATH="Z:$root/python;Z:$root/python/Library/bin" PYTHONPATH="Z:$PWD;Z:$site;Z:$root/torch" \
    wine "$root/python/python.exe" "$@" 2>&1 | cat
}
run_tests "$@"
