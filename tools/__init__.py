"""For maintainers, and not installed: the docs' tables and picture, made from docs/results/runs.csv."""
