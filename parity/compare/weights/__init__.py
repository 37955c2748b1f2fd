"""A graph's weights beside the checkpoint's."""
