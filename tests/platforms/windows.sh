#!/usr/bin/env bash
# Runs tests on Windows's Python under Wine. The first run downloads that Python and the dependencies.
source "$(dirname "$0")/common.sh"
need wine "Debian's wine and wine64"
need micromamba "micromamba, which fetches Python from conda-forge"
root=$home/windows site=$home/windows/site python=windows_python
mkdir -p "$root"

# NumPy aborts on Wine's own C runtime, and Python 3.12 on Wine 8.
export WINEPREFIX=$root/prefix WINEDEBUG=-all WINEDLLOVERRIDES='mscoree=;mshtml=;winedbg.exe=d;ucrtbase=n'
[[ -e $root/python/python.exe ]] ||
  micromamba create --quiet --yes --prefix "$root/python" --platform win-64 --channel conda-forge python=3.11
[[ -e $WINEPREFIX/system.reg ]] || WINEDLLOVERRIDES='mscoree=;mshtml=' wine winecfg -v win10
install_dependencies --platform win_amd64 colorama

windows_python() {
  # Python cannot open a file that Wine has inherited as a standard stream, but it can a pipe.
  : | WINEPATH="Z:$root/python;Z:$root/python/Library/bin" PYTHONPATH="Z:$PWD;Z:$site" \
    wine "$root/python/python.exe" "$@" 2>&1 | cat
}
run_tests "$@"
