"""What a run leaves for its user: result.json, report.html and the delivered files."""
