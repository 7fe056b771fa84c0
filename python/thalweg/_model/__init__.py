"""What averages and planes do to a user's model: swapping weights, tensors' roles, and wrappers."""
