"""Tables, figures and the HTML page of a report, built from plain data."""
