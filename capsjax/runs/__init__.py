"""The run folder and its format, and what can be done with a trained model."""
