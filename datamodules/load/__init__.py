"""Batches, their augmentation, and the LightningDataModule."""
