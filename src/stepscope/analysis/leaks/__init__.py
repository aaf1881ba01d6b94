"""Memory that grows with every step and is never given back."""
