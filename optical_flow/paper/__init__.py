"""The optical-flow case study of "Continual Learning through Hamilton Equations", section 4."""
