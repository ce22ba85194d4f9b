"""All that runs and checkpoints of earlier formats need of the data. No other package knows of those formats."""
