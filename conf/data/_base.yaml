# Settings for every data set. A data set's own defaults are registered with it, in datamodules/sets.
{}
