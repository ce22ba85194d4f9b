"""The columns of a manifest, and the parts of a split."""

TRAIN, VAL, TEST, CALIBRATION, EXCLUDED, UNUSED = range(6)
SPLIT_NAMES = "train", "val", "test", "calibration", "excluded", "unused"
FITTED = "train", "val", "calibration"
MANIFEST_COLUMNS = "path", "label", "group", "split", "copies"
SAMPLE = "sample"
SEQUENCE = "sequence"
MASK = "mask"
REASON = "reason"  # It says why an image is excluded as a leak.
MARK = "label_"  # Before a finding's name, it gives the column of that finding's marks.
NO_FINDING = "none"
