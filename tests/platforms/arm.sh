#!/usr/bin/env bash
# Runs tests on Linux for Arm under qemu. The first run downloads Debian's Python and the dependencies.
source "$(dirname "$0")/common.sh"
need qemu-aarch64-static "Debian's qemu-user-static"
root=$home/arm/root site=$home/arm/site python=$home/arm/python state=$home/arm/apt
usual=(tests/platforms tests/promises/test_stored_data.py)

if [[ ! -e $root/lib/ld-linux-aarch64.so.1 ]]; then
  # A private state leaves this system's packages alone.
  mkdir -p "$state"/{lists,cache/archives}/partial "$root"
  : >"$state/status"
  apt=(apt-get -qq -o "Dir::State::lists=$state/lists" -o "Dir::State::status=$state/status"
    -o "Dir::Cache=$state/cache" -o APT::Architecture=arm64 -o APT::Architectures=arm64)
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends python3.11 libstdc++6 libgomp1
  for package in "$state"/cache/archives/*.deb; do dpkg -x "$package" "$root"; done
  ln -sf aarch64-linux-gnu/ld-linux-aarch64.so.1 "$root/lib/"
fi
install_dependencies --platform=manylinux{_2_28,_2_27,2014}_aarch64

# With -0, this script is Python's `sys.executable`, so that it can start another Python.
cat >"$python" <<END
#!/bin/sh
export PYTHONHOME='$root/usr' PYTHONPATH="\$PYTHONPATH:$site"
exec qemu-aarch64-static -L '$root' -cpu '${CPU:-neoverse-n1}' -0 "\$0" '$root/usr/bin/python3.11' "\$@"
END
chmod +x "$python"
PYTHONPATH=$PWD run_tests "$@"
