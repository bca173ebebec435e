"""The same mechanisms for a torch callable, whose operations are followed as they run."""
