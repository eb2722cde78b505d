# Sourced by the other scripts. It moves to the repository's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
REPO=$PWD

say() { printf '\n==> %s\n' "$*" >&2; }

# Installs those Debian packages that are missing, if we have the right to. Else it says how.
install_system_packages() {
    local package missing=() sudo=()
    if ! command -v apt-get >/dev/null; then
        say "This is not Debian or Ubuntu. Install the counterparts of: $*"
        return
    fi
    for package; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || sudo=(sudo -n)
    if ! "${sudo[@]}" true 2>/dev/null; then
        say "Some packages are missing: sudo apt-get install ${missing[*]}"
        return
    fi
    say "Installing ${missing[*]}"
    "${sudo[@]}" apt-get update -qq
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

find_python() {
    local python system=
    # A distribution's own build is optimised, and a fifth quicker than the usual one from pyenv.
    [[ $OSTYPE == linux* ]] && /usr/bin/python3 -c 'import ensurepip' 2>/dev/null && system=/usr/bin/python3
    for python in ${PYTHON:-$system python3 python3.14 python3.13 python3.12 python3.11}; do
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo "$python" && return
    done
    say "offsite needs Python 3.11 or later. Install one, or name it: PYTHON=/path/to/python"
    return 1
}

# Makes the virtual environment $1 unless it exists, and puts it first on PATH.
use_venv() {
    local python
    if [[ ! -x $1/bin/pip ]]; then
        python=$(find_python)
        "$python" -c 'import ensurepip' 2>/dev/null || install_system_packages python3-venv
        "$python" -m venv "$1"
    fi
    export PATH="$1/bin:$PATH"
}

pip_install() { pip install --quiet --disable-pip-version-check --constraint "$REPO/constraints.txt" "$@"; }
