"""Results in netCDF files; docs/saving.md describes the format."""
