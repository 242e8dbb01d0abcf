"""From image files to stacks of images of one format."""
