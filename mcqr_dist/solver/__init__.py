"""Standardising, the bundle and Newton steps, and the certificate. Sees data only through passes."""
