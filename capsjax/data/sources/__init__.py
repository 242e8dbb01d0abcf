"""A user's own data: arrays, .npz files, class folders and CSV files."""
