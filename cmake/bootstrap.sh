# Shared by the `run` scripts: installs what is missing, and configures a build.
# shellcheck shell=bash

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/shardlib
jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
# Copies of the tree, such as the one that pip builds in the tests, then share its objects.
export CCACHE_BASEDIR=$root

header_packages=(nlohmann-json3-dev libxxhash-dev libdlpack-dev doctest-dev libcli11-dev)
build_packages=(g++ cmake ninja-build ccache python3 libdnnl-dev libcsv-dev libopenmpi-dev
  openmpi-bin libzip-dev zlib1g-dev "${header_packages[@]}")

say() { printf '== %s\n' "$*" >&2; }

# Installs those of these Debian or Ubuntu packages that are missing. Elsewhere it lists them.
need_packages() {
  if ! command -v apt-get >/dev/null; then
    say "This needs your system's equivalents of these Debian packages: $*"
    return
  fi
  local missing=() package as_root=()
  for package; do
    dpkg-query -W -f='${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      say "As root, run: apt-get install ${missing[*]}"
      return 1
    fi
    as_root=(sudo)
  fi
  say "Installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq >&2 || say "Some package lists could not be updated"
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

# configure FOLDER [CMAKE_ARGUMENT...]. It prints only when something is wrong.
configure() {
  local folder=$1 generator=() log
  shift
  if [[ ! -f $folder/CMakeCache.txt ]] && command -v ninja >/dev/null; then generator=(-G Ninja); fi
  log=$(cmake -S "$root" -B "$folder" "${generator[@]}" "$@") || { echo "$log" >&2; return 1; }
}

# build FOLDER [TARGET...]
build() {
  local folder=$1
  shift
  cmake --build "$folder" --parallel "$jobs" ${1:+--target} "$@" >&2
}

# pip_environment NAME REQUIREMENT...: sets `environment` to a cached one that has these.
pip_environment() {
  environment=$cache/$1
  shift
  [[ $(cat "$environment/requirements" 2>/dev/null) == "$*" ]] && return
  need_packages python3-venv
  say "Installing $* into $environment"
  python3 -m venv --clear "$environment"
  "$environment/bin/pip" install --quiet "$@" >&2
  echo "$*" >"$environment/requirements"
}

find_conda() { command -v micromamba mamba conda | head -n 1 || true; }

# conda_environment NAME PACKAGE...: the same, from conda-forge. One that lacks some is completed.
conda_environment() {
  local action=create
  environment=$cache/$1
  shift
  [[ $(cat "$environment/requirements" 2>/dev/null) == "$*" ]] && return
  [[ ! -d $environment/conda-meta ]] || action=install
  say "Installing $* into $environment"
  "$(find_conda)" $action --quiet --yes --prefix "$environment" --override-channels \
    -c conda-forge "$@" >&2
  echo "$*" >"$environment/requirements"
}

# Sets `gcc13` to g++ 13: the system's, or else conda-forge's, since Debian 12 has none.
need_gcc13() {
  if [[ -z $(find_conda) ]] || command -v g++-13 >/dev/null; then
    need_packages g++-13
    gcc13=g++-13
  else
    conda_environment gcc13 gxx=13
    gcc13=$environment/bin/g++
  fi
}

# Sets `torch_python` to an interpreter with PyTorch, transformers and peft: $SHARDLIB_PYTHON, or else
# a cached one. conda-forge's CPU build is far smaller than PyPI's, so it is preferred.
need_torch() {
  local others=('transformers=5.*' peft safetensors numpy)
  if [[ -n ${SHARDLIB_PYTHON:-} ]]; then
    torch_python=$SHARDLIB_PYTHON
  elif [[ -n $(find_conda) ]]; then
    conda_environment torch python=3.12 pytorch-cpu=2.13 "${others[@]}"
    torch_python=$environment/bin/python
  else
    pip_environment torch-pip 'torch==2.13.*' "${others[@]/=/==}"
    torch_python=$environment/bin/python
  fi
}

# After need_torch: moves `torch_python` to an environment that has TorchRec on top of that PyTorch.
# FBGEMM is built against one PyTorch, and 1.9 does not load into 2.13. TorchRec 1.9 runs on 1.8.
add_torchrec() {
  local folder=$cache/torchrec version=1.9.2
  local check="import torchrec; assert torchrec.__version__.startswith('$version')"
  "$torch_python" -c "$check" 2>/dev/null && return
  if ! "$folder/bin/python" -c "$check" 2>/dev/null; then
    say "Installing TorchRec into $folder"
    "$torch_python" -m venv --clear --system-site-packages "$folder"
    # Their dependencies would bring the CUDA builds of FBGEMM and PyTorch.
    "$folder/bin/pip" install --quiet --no-deps fbgemm-gpu-cpu==1.8.0 torchrec==$version tensordict \
      torchmetrics==1.0.3 >&2
    "$folder/bin/pip" install --quiet --no-warn-conflicts pyre-extensions lightning-utilities tqdm \
      orjson cloudpickle pyvers importlib_metadata >&2
  fi
  torch_python=$folder/bin/python
}
