"""References and the two ways to match residuals to them. Arrays in, arrays out."""
