"""Results, and the text and pages that show them."""
