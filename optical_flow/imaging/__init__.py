"""Images and flow fields: filters, warping, errors and the classical estimates."""
