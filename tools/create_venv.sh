#!/bin/sh
# Check the build's prerequisites, and create the virtual environment $1 unless it exists.
# Run it in the repository's root. $PYTHON overrides the search for .python-version's interpreter.
set -eu

venv=$1
required_version=$(cat .python-version)

exit_with_error() {
    printf '%s\n' "$@" >&2
    exit 1
}

print_version() {
    "$1" -c 'import sys; print(*sys.version_info[:2], sep=".")' 2>/dev/null
}

find_python() {
    uv_python=$(uv python find --system --no-project "$required_version" 2>/dev/null || true)
    for candidate in "python$required_version" python3 python "$uv_python"; do
        if [ "$(print_version "$candidate")" = "$required_version" ]; then
            echo "$candidate"
            return
        fi
    done
    exit_with_error \
        "skexpert needs Python $required_version, which was not found. Get it with one of:" \
        "    uv python install $required_version" \
        "    pyenv install $required_version" \
        "    conda create -n python$required_version -c conda-forge python=$required_version" \
        "If it is then not on PATH, run: make PYTHON=/path/to/python$required_version"
}

# CC and CXX may contain arguments.
for compiler in "${CC:-cc}" "${CXX:-c++}"; do
    command -v "${compiler%% *}" >/dev/null || exit_with_error \
        "skexpert needs a C and a C++ compiler, but $compiler was not found." \
        "On Debian or Ubuntu, run: apt-get install gcc g++" \
        "On macOS, run: xcode-select --install"
done

python=${PYTHON:-$(find_python)}
version=$(print_version "$python") || exit_with_error "PYTHON=$python is not a Python interpreter."
if [ -e "$venv/pyvenv.cfg" ] && [ "$(print_version "$venv/bin/python")" != "$version" ]; then
    exit_with_error "$venv was not created by Python $version. Delete it, and run make again."
fi
[ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
