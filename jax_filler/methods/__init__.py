"""The methods that harden a trained model."""
