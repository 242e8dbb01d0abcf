"""From picture files to stacks of images of one format."""
