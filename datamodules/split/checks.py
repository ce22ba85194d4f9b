"""The checks that do not depend on how an input was understood. They come before any new split."""

from datamodules.discover.groups.unused import require_no_leaking_key
from datamodules.discover.stray_masks import require_no_label_maps
from datamodules.manifest import Manifest


def require_fair(manifest: Manifest) -> None:
    """Only a user's files are guessed at. A run's own table is taken word for word."""
    if manifest.options.name == "folder" and not manifest.from_run and len(manifest):
        require_no_label_maps(manifest)
        require_no_leaking_key(manifest)
