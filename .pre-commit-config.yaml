# The hooks use the tools that `make lint` installs, so their versions are those of CI.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types: [python]
      - id: eslint
        name: eslint
        entry: npx --no-install eslint
        language: system
        files: ^src/.*\.js$
