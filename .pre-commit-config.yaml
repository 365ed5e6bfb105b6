# These run the versions that the project pins. Install with: uv run --all-extras pre-commit install
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff check
        entry: uv run --all-extras ruff check --fix
        language: system
        types: [python]
      - id: format
        name: ruff format
        entry: uv run --all-extras ruff format
        language: system
        types: [python]
      - id: sync
        name: same name, same text
        entry: uv run --all-extras pytest --quiet tests/tools/test_sync.py::test_no_script_has_drifted
        language: system
        files: ^cleanrl/[^/_][^/]*\.py$
        pass_filenames: false
