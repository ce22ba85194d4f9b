"""Finding the patients, or whatever else ties images together, in paths, columns and DICOM headers."""
