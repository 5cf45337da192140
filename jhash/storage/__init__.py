"""Files and directories that are replaced atomically."""
