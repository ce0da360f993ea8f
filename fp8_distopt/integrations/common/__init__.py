"""What the adapters for Accelerate, the transformers Trainer and Lightning share."""
