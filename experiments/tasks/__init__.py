"""Each task is a module with `perform(run)`."""
