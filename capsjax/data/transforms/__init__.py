"""What happens to a batch on the device, in JAX."""
