"""From any input to a manifest: layouts, tables, masks and groups."""
