"""Images and volumes of any size, each with a mask."""
