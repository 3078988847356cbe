"""The rule that turns measurements into a verdict. It imports no torch and runs no search."""
