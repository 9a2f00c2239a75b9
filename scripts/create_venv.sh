#!/bin/sh
# Create .venv with the Python version in .python-version, whatever `python3` is.
# The PYTHON variable names an interpreter to try first.
set -eu
version=$(cat .python-version)

has_required_version() {
    "$1" -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != sys.argv[1])' "$version" \
        2>/dev/null
}

if has_required_version .venv/bin/python && [ -x .venv/bin/pip ]; then
    exit 0
fi
for interpreter in "${PYTHON:-}" "python$version" python3 python \
    "$(uv python find --system "$version" 2>/dev/null)" \
    "$(pyenv prefix "$version" 2>/dev/null)/bin/python"; do
    if has_required_version "$interpreter"; then
        exec "$interpreter" -m venv --clear .venv
    fi
done
echo "MolPath needs Python $version: install it with \`uv python install $version\` or from" \
    "https://www.python.org/downloads/, then run make again." >&2
exit 1
