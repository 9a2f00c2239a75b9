"""The steps of survival and association analyses."""
