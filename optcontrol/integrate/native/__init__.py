"""Running the integration loop as native code."""
