"""From picture files to stacks of uint8 images of one format."""
