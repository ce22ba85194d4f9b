def find_runs(x): return []
