"""What formats 4 and 5 did with covariates."""

from datamodules.options import DataOptions


def keeps_stored_covariates(options: DataOptions) -> bool:
    """Such a run goes on unchecked, with a category for each spelling, since its weights are for those."""
    return options.split_as is not None and options.split_as < 6
