"""Graph analyses and conversions that both export and the engines use."""
