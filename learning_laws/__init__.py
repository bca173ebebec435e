"""Laws of learning."""
