"""What `rankmesh info` finds out about this machine and this Python environment."""
