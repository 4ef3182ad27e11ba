# `make hooks` installs these. They run the tools in .venv, so their versions match `make lint`'s.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: unsupported
        types_or: [python, pyi]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: unsupported
        types_or: [python, pyi]
        require_serial: true
      - id: whitespace
        name: whitespace errors and conflict markers
        entry: git diff --cached --check
        language: unsupported
        pass_filenames: false
