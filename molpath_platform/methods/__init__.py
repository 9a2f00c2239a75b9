"""The methods that a study can use: a module or package for each, implementing `Method`."""
