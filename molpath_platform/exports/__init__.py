"""Files for other tools: models, GeoJSON, tiles and query results."""
