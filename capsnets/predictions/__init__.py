"""The table of predictions: its columns, and the decisions in it. Predictors write it, and scores read it."""
