"""The steps that run SQL models and publish the warehouse."""
