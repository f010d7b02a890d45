#!/usr/bin/env bash
# Installs the last commit as users would, and runs it outside the checkout. It downloads packages.
set -euo pipefail
repo=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export XDG_DATA_HOME=$work/data XDG_CACHE_HOME=$work/cache PATH=$work/venv/bin:$PATH
unset PYTHONPATH "${!MIOPEN_@}"
layer=32-14-14-3x3-32-14-14-2-1x1-1x1-1x1-0-NCHW-FP32-F
install() { pip install --quiet "$@"; }
says() { # TEXT COMMAND...
  local output
  output=$("${@:2}" 2>&1) || true
  grep -qF -- "$1" <<<"$output" || { printf '%s\n%s did not say: %s\n' "$output" "${*:2}" "$1"; exit 1; }
}

git clone --quiet "$repo" source
"${PYTHON:-python3}" -m venv builder
"${PYTHON:-python3}" -m venv venv
builder/bin/pip install --quiet build
builder/bin/python -m build --outdir dist source >build.log 2>&1 || { cat build.log; exit 1; }
diff <(git -C source ls-files | grep -vE '^(\.|benchmarks/results/)' | sort) \
  <(tar -tzf dist/*.tar.gz | cut -d/ -f2- | grep -vE '^$|/$|PKG-INFO|\.egg-info/' | sort)
diff <(git -C source ls-files finddb miopen_py solvers | sort) \
  <(python -m zipfile -l dist/*.whl | awk 'NR > 1 && !/dist-info/ { print $1 }' | sort)

for package in dist/*.whl dist/*.tar.gz "git+file://$work/source"; do
  echo "== $package"
  install "$package"
  miopen-py tune $layer
  says find-db miopen-py find $layer
  miopen-py run $layer
  says "hit rate" miopen-py find resnet50 --target gfx942 --html audit.html
  pip uninstall --quiet --yes miopen-py
  rm -r data/miopen-py cache/miopen-py
done

echo "== The extras"
install dist/*.whl
says "'.[torch]'" python -c "import miopen_py.torch"
says "'.[gpu]'" miopen-py find $layer --target gpu
says "'.[learn]'" miopen-py learn
says "'.[postgres]'" miopen-py db stats --db "postgresql:///finddb?host=$work"
says "'.[cluster]'" miopen-py tune $layer --scheduler tcp://127.0.0.1:1
extra() { (cd source && install ".[$1]" "${@:2}"); } # as those messages say
extra learn
for channels in 8 16 24 32 40; do echo "${layer/#32/$channels}"; done | miopen-py tune - --budget 0 >/dev/null 2>&1
says "Stored a ranker" miopen-py learn
extra postgres
says "$work/.s.PGSQL" miopen-py db stats --db "postgresql:///finddb?host=$work"
extra cluster
python -c "
import distributed, miopen_py as mi
local = dict(n_workers=1, processes=False, protocol='tcp', host='127.0.0.1', dashboard_address='127.0.0.1:0')
with distributed.LocalCluster(**local) as cluster:
    assert mi.tune(mi.load_workload('$layer'), scheduler=cluster.scheduler_address).measurements"
extra torch "${TORCH:-torch}"
python -c "
import torch, miopen_py.torch
model, x = torch.nn.Conv2d(8, 8, 3), torch.rand(1, 8, 9, 9)
torch.testing.assert_close(miopen_py.torch.optimize(model)(x), model(x))"
extra gpu "${TORCH:-torch}" triton # a GPU build of PyTorch would bring it
python -c "import solvers.gpu.conv"
pip check
echo "Every way of installing works."
